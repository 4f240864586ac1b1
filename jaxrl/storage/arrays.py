"""Named arrays in a file that `numpy.load` opens."""

import zipfile
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]


def save(path: Path, arrays: Arrays) -> None:
    """Write them uncompressed, since floats barely shrink."""
    with zipfile.ZipFile(path, "w") as archive:  # `numpy.savez` keeps some names for itself
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


def restore(path: Path) -> Arrays:
    """What `save` wrote. Types that NumPy lacks, such as bfloat16, come back as raw bytes."""
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)
