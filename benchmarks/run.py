"""Benchmark fairveil's rounds and commands, and compare it with a baseline and other toolkits."""

import argparse
import os
import platform
import sys
from importlib import import_module

import rounds

ROUND_BENCHMARKS = {
    "round": rounds.compare_with_baseline,
    "avx2": rounds.compare_under_avx2,
    "settings": rounds.compare_settings,
    "interactions": rounds.compare_interactions,
    "scale": rounds.measure_scaling,
}
# Each has a `run_benchmark`, and is imported on demand because it may need optional libraries.
BENCHMARK_MODULES = ("toolkits", "recourse", "scorers", "commands", "policy", "dashboard")


def main() -> None:
    """Run the benchmarks that the command line selects."""
    names = [*ROUND_BENCHMARKS, *BENCHMARK_MODULES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--agents", type=float, default=1e6, help="agents in the round benchmarks")
    parser.add_argument("--largest", type=float, default=1e8, help="maximum agents in 'scale'")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in options.only:
        if name in ROUND_BENCHMARKS:
            size = options.largest if name == "scale" else options.agents
            ROUND_BENCHMARKS[name](int(size), options.backend)
        else:
            import_module(name).run_benchmark()


if __name__ == "__main__":
    main()
