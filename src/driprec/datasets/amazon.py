"""The paper's two platforms, from the Amazon ratings of 2014 (He and McAuley, 2016)."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import polars as pl

from driprec.data.filters import reduce_to_core
from driprec.data.matrix import InteractionMatrix
from driprec.errors import FileError, InsufficientDataError, build_unknown_name_error, logger
from driprec.io.interactions import read_interactions

PUBLISHER_URL = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles"


@dataclass(frozen=True)
class Recipe:
    min_overlapping: int
    """The minimum number of items in each domain, for a user who has several domains."""
    min_other: int
    """The minimum number of items for a single-domain user, and of users for an item."""
    domains: dict[str, tuple[str, int, int, int]]
    """The category, and the counts of users, items and interactions in the paper's Table 1."""


RECIPES = {
    "p1": Recipe(
        10,
        20,
        {
            "book": ("Books", 35_987, 39_049, 1_726_231),
            "movie": ("Movies_and_TV", 17_056, 15_620, 609_552),
            "cd": ("CDs_and_Vinyl", 5_941, 9_069, 211_617),
            "game": ("Video_Games", 1_049, 1_064, 20_568),
        },
    ),
    "p2": Recipe(
        5,
        10,
        {
            "home": ("Home_and_Kitchen", 10_317, 7_605, 127_091),
            "health": ("Health_and_Personal_Care", 8_690, 5_750, 123_905),
            "grocery": ("Grocery_and_Gourmet_Food", 4_869, 2_884, 71_269),
            "tools": ("Tools_and_Home_Improvement", 1_804, 1_422, 18_040),
        },
    ),
}


def build_platform(name: str, origin: str = PUBLISHER_URL) -> tuple[pl.DataFrame, tuple[Path, ...]]:
    """Return the platform's rows and the files that were read. `origin` is a directory or a URL."""
    if name not in RECIPES:
        raise build_unknown_name_error("platform", name, RECIPES)
    recipe = RECIPES[name]
    with tempfile.TemporaryDirectory() as download_directory:
        files = {
            domain: _fetch_file(origin, f"ratings_{category}.csv", Path(download_directory))
            for domain, (category, *_) in recipe.domains.items()
        }
        log = read_interactions(files, columns="user,item,rating,timestamp")
    core = reduce_to_core(log.histories, partial(_select_interactions, recipe))
    if not core.matrix.nnz:
        raise InsufficientDataError(
            f"The paper's filters leave none of the {log.histories.matrix.nnz:,} rows. Use the complete ratings files "
            "of 2014, whose columns are user, item, rating and timestamp."
        )
    rows = log.catalog.to_frame()[core.matrix.indices]
    users = log.users.gather(core.get_user_indices())
    return rows.select(user=users, item="item", domain="domain", timestamp=core.first_time), log.files


def _select_interactions(recipe: Recipe, interactions: InteractionMatrix) -> np.ndarray:
    """One pass of the appendix's filters. A user below the minimum in one domain keeps their other domains."""
    counts = interactions.counts
    is_overlapping = (counts >= recipe.min_overlapping).sum(axis=1, keepdims=True) >= 2
    has_min_items = counts >= np.where(is_overlapping, recipe.min_overlapping, recipe.min_other)
    has_min_users = interactions.count_item_users() >= recipe.min_other
    users, domains = interactions.get_user_indices(), interactions.get_domain_indices()
    return has_min_items[users, domains] & has_min_users[interactions.matrix.indices]


def compare_with_paper(name: str, rows: pl.DataFrame) -> pl.DataFrame:
    """Return each domain's counts next to those of the paper's Table 1."""
    records = []
    for domain, (_, *published_counts) in RECIPES[name].domains.items():
        domain_rows = rows.filter(domain=domain)
        counts = domain_rows["user"].n_unique(), domain_rows["item"].n_unique(), len(domain_rows)
        records.append([domain, *(count for pair in zip(counts, published_counts, strict=True) for count in pair)])
    columns = [f"{kind}{suffix}" for kind in ("users", "items", "interactions") for suffix in ("", " (paper)")]
    return pl.DataFrame(records, ["domain", *columns], orient="row")


def _fetch_file(origin: str, name: str, download_directory: Path) -> Path:
    if not origin.startswith(("http://", "https://")):
        for path in (Path(origin, name), Path(origin, f"{name}.gz")):
            if path.is_file():
                return path
        raise FileError(
            f"{origin} has no {name}. Download it from {PUBLISHER_URL}/{name}, or omit `from`.", "from", origin
        )
    url, path = f"{origin.rstrip('/')}/{name}", download_directory / name
    logger.info(f"Downloading {url}")
    try:
        with urlopen(url, timeout=60) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
            if response.length:
                raise OSError("the connection closed early")
    except (OSError, HTTPException) as error:
        message = f"Cannot download {url}: {error}. Download the files manually, and set `from` to their directory."
        raise FileError(message, "from", origin) from error
    return path
