"""The Mesa model, with its populations, training, execution and results."""

import warnings

# Importing Mesa in a notebook without widgets warns of a progress bar that is never shown.
warnings.filterwarnings("ignore", "IProgress not found", module="tqdm")
