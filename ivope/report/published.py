"""The published errors that a benchmark's figure marks."""

import pandas as pd

CREDIT = (
    "Published: read off figure 4 of the poster of Xu, Chen, Srinivasan, de Freitas, Doucet and Gretton, "
    "Learning Deep Features in Instrumental Variable Regression. "
    "Their policies and logs are not ours, so the comparison is of protocol, not of data."
)
NOISES = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5]
# Median absolute error at each noise.
ERRORS = {
    ("catch", "fqe"): [0.00019, 0.0097, 0.0105, 0.0051, 0.0093, 0.040],
    ("catch", "dfiv"): [0.0058, 0.0058, 0.0017, 0.022, 0.0094, 0.021],
    ("catch", "deepgmm"): [0.039, 0.025, 0.036, 0.021, 0.039, 0.023],
    ("catch", "kiv"): [0.120, 0.107, 0.123, 0.134, 0.071, 0.073],
    ("mountain_car", "fqe"): [4.91, 2.59, 2.57, 0.41, 2.18, 0.67],
    ("mountain_car", "dfiv"): [5.93, 3.80, 4.07, 2.00, 2.08, 5.20],
    ("mountain_car", "deepgmm"): [28.2, 28.0, 19.4, 17.2, 14.6, 9.84],
    ("mountain_car", "kiv"): [39.5, 38.4, 42.6, 44.3, 45.7, 47.1],
    ("cartpole", "fqe"): [0.46, 0.31, 0.18, 0.64, 0.21, 0.40],
    ("cartpole", "dfiv"): [2.39, 1.52, 4.08, 3.64, 4.99, 3.73],
    ("cartpole", "deepgmm"): [0.71, 2.66, 0.91, 1.15, 1.18, 1.43],
    ("cartpole", "kiv"): [36.7, 29.0, 41.3, 48.2, 41.3, 43.2],
}


def errors() -> pd.DataFrame:
    rows = [(*key, noise, error) for key, line in ERRORS.items() for noise, error in zip(NOISES, line, strict=True)]
    return pd.DataFrame(rows, columns=["task", "estimator", "noise", "error"])


SPRITES_CREDIT = "Published: figure 3 of the poster of Xu et al., on the real dSprites images."
# Median squared error with 5,000 and with 10,000 rows.
SPRITES: dict[str, list[float]] = {
    "dfiv": [2.01, 1.21],
    "deepgmm": [3.87, 3.19],
    "kiv": [10.0, 8.68],
    "least_squares": [91, 92],
}


def sprite_errors() -> pd.DataFrame:
    rows = [(name, *point) for name, line in SPRITES.items() for point in zip((5000, 10_000), line, strict=True)]
    return pd.DataFrame(rows, columns=["estimator", "rows", "error"])
