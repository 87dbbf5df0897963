"""Social learning on generated networks and on user-supplied edges."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import yaml
from builders import make_loan_scenario, make_loans

import fairveil
from fairveil import InputError, StrategicModel

FRAME = make_loans(400).assign(client=[f"Ann {n}" for n in range(400)])
GRAPH = nx.relabel_nodes(nx.gnm_random_graph(400, 3000, seed=0), FRAME["client"].to_dict())


def simulate_beliefs(**agents):
    """Return the final beliefs of a model with the settings `agents`."""
    model = StrategicModel(make_loan_scenario(FRAME), agents=agents)
    model.run_model()
    return model.applicants.read_column("beliefs")


def test_complete_graph_within_groups_equals_shared_learning():
    groups = FRAME.groupby("sex").indices.values()
    pairs = [pair for rows in groups for pair in itertools.combinations(rows, 2)]
    shared = simulate_beliefs(belief={"rate": 0.02, "shared": True})
    assert np.abs(shared - simulate_beliefs(belief={"rate": 0.02})).max() > 0.1
    for network in ({"edges": pairs, "over": "row"}, {"neighbours": 256, "homophily": 1}):
        np.testing.assert_allclose(
            simulate_beliefs(belief={"rate": 0.02}, network=network), shared, atol=1e-5
        )


@pytest.mark.parametrize("network", [0, {"edges": [], "over": "row"}, {"trust": 0}], ids=str)
def test_network_without_edges_equals_individual_learning(network):
    assert np.array_equal(simulate_beliefs(network=network), simulate_beliefs())


def collect_row_edges(model):
    """Return the data rows of each pair of an agent and a neighbour that it observes."""
    rows = model.agents.get("row")
    return {
        (rows[agent.index], rows[other.index])
        for agent in model.agents
        for other in agent.neighbours
    }


def test_person_graph_is_restricted_to_agents_and_counts_dropped_edges():
    scenario = make_loan_scenario(FRAME, person="client") | {
        "agents": {"network": GRAPH},
        "replicates": 1,
    }
    model = StrategicModel(scenario)
    subgraph = GRAPH.subgraph(FRAME["client"][[agent.row for agent in model.agents]])
    names = {
        (FRAME["client"][source], FRAME["client"][target])
        for source, target in collect_row_edges(model)
    }
    assert names == set(subgraph.to_directed().edges)

    result = fairveil.run(scenario)
    assert result.record["network"]["kept"] == subgraph.number_of_edges()
    expected_prefix = f"Of your 3,000 edges, {3000 - subgraph.number_of_edges():,} "
    assert any(note.startswith(expected_prefix) for note in result.notes)
    assert "Ann" not in str(result.record)


def test_source_observes_target_in_directed_graph():
    chain = nx.DiGraph(itertools.pairwise(range(400)))
    model = StrategicModel(
        make_loan_scenario(FRAME), agents={"network": {"edges": chain, "over": "row"}}
    )
    assert {target - source for source, target in collect_row_edges(model)} == {1}


def test_each_row_copy_observes_one_copy_of_each_neighbour():
    scenario = make_loan_scenario(FRAME, person="client") | {"agents": {"network": GRAPH}}
    single, copied = StrategicModel(scenario), StrategicModel(scenario, population={"size": 2400})
    assert collect_row_edges(copied) == collect_row_edges(single)
    rows = copied.agents.get("row")
    for agent in copied.agents:
        assert len({rows[other.index] for other in agent.neighbours}) == len(agent.neighbours)
    assert np.bincount(copied.applicants.network.neighbours).max() < 30


@pytest.mark.parametrize(
    "format_edges",
    [
        lambda edges: edges.to_csv(index=False),
        lambda edges: edges.assign(weight=1)[["weight", "target", "source"]].to_csv(
            sep=";", index=False
        ),
        lambda edges: "Friends\n\n" + edges.to_csv(index=False).upper().replace("\n", "\n,\n"),
        lambda edges: pd.concat([edges, edges]).to_csv(index=False, header=["a", "b"], sep="\t"),
    ],
)
def test_relative_edge_file_matches_graph(format_edges, tmp_path):
    FRAME.to_csv(tmp_path / "loans.csv", index=False)
    (tmp_path / "ties.csv").write_text(format_edges(nx.to_pandas_edgelist(GRAPH)))
    scenario = make_loan_scenario(person="client") | {"agents": {"network": "ties.csv"}}
    scenario["population"] |= {"data": None, "file": "loans.csv"}
    (path := tmp_path / "scenario.yaml").write_text(yaml.safe_dump(scenario))
    assert collect_row_edges(StrategicModel(path)) == collect_row_edges(
        StrategicModel(path, agents={"network": GRAPH})
    )
    fairveil.run(path, replicates=1, rounds=1, regimes="pfa").save(tmp_path / "run")
    assert str(tmp_path) not in (tmp_path / "run" / "report.html").read_text()


def test_graph_is_available_to_networkx_and_mesa():
    model = StrategicModel("german", rng=0, agents={"network": {"homophily": 1}})
    agent = model.agents[7]
    assert nx.attribute_assortativity_coefficient(model.graph, "group") == 1
    assert set(model.graph[7]) == {other.index for other in agent.neighbours}
    assert set(agent.cell.neighborhood.agents) == set(agent.neighbours)
    assert len(agent.neighbours) == 8


@pytest.mark.parametrize(
    ("network", "population", "message"),
    [
        (
            [("Ann 1", "Bob")],
            {"person": "client"},
            "edges: 1 of 1 .* column 'client', such as 'bob'",
        ),
        ({"edges": [(1, 400)], "over": "row"}, {}, "not a data row from 0 to 399"),
        ({"edges": GRAPH.edges}, {"person": "client"}, "give the graph itself"),
        ([(1, 2)], {}, "over: say what the edges join"),
        ({"edges": [(1, 2, 3)], "over": "row"}, {}, "Head its two columns"),
        ({"edges": [(1, 2)], "neighbours": 3}, {}, "neighbours: it is for networks that are gen"),
        ({"neighbours": -1}, {}, "agents.network.neighbours"),
        ({"edges": "lost.csv", "over": "row"}, {}, "edges: cannot read .*lost.csv"),
        (256, {"size": 50_000_000}, "agents.network: .* fewer neighbours"),
    ],
)
def test_invalid_network_is_rejected_with_key_and_hint(network, population, message, monkeypatch):
    monkeypatch.setattr("fairveil.agents.engine.cpu.CpuBackend.get_free_bytes", lambda _: 8 * 10**9)
    with pytest.raises(InputError, match=message):
        fairveil.run(
            make_loan_scenario(FRAME, **population), agents={"network": network}, backend="cpu"
        )


@pytest.mark.parametrize("text", ["Ann 1,Ann 2\nAnn 3,Ann 4\n", "Ann 1,Ann 2\nAnn 1,Ann 2\n"])
def test_edge_file_without_header_is_rejected(text, tmp_path):
    (path := tmp_path / "ties.csv").write_text(text)
    with pytest.raises(InputError, match="edges: its first line is an edge"):
        fairveil.run(make_loan_scenario(FRAME, person="client"), agents={"network": path})


def test_loading_requires_the_same_edges(tmp_path):
    model = StrategicModel(make_loan_scenario(FRAME, person="client"), agents={"network": GRAPH})
    model.step()
    model.save(path := tmp_path / "model.npz")
    with pytest.raises(InputError, match="Give them again"):
        StrategicModel.load(path, data=FRAME)
    with pytest.raises(InputError, match="other edges"):
        StrategicModel.load(path, data=FRAME, agents={"network": list(GRAPH.edges)[1:]})
    loaded = StrategicModel.load(path, data=FRAME, agents={"network": GRAPH})
    for instance in (model, loaded):
        instance.run_model()
    assert loaded.measures == model.measures


def test_override_extends_shorthand_setting():
    scenario = make_loan_scenario() | {"agents": {"network": 3, "turnover": 0.2}}
    changes = {"agents.network.trust": 0.5, "agents.turnover.accepted": 1}
    agents = fairveil.load_scenario(scenario, **changes).agents
    assert (agents.network.neighbours, agents.network.trust, agents.turnover_rates) == (
        3,
        0.5,
        (1, 0.2),
    )


def test_integer_network_in_yaml_sets_neighbour_count(tmp_path):
    text = "population: {dataset: german}\nagents: {network: 3}\nsweep: {agents.network: [0, 8]}"
    (path := tmp_path / "scenario.yaml").write_text(text)
    assert fairveil.load_scenario(path).agents.network.neighbours == 3
    assert fairveil.run(path, rounds=1, replicates=1).swept == {"agents.network": [0, 8]}
