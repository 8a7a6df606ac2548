"How many resized or recompressed copies `check_data` finds, and how many other pictures it names, beside ImageHash."

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import imagehash
import numpy as np
import pandas as pd
import skimage.data
import torch
from fastai.learner import Learner
from fastai.vision.all import ImageDataLoaders, Resize
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

import fastai_guard  # noqa: F401

PHOTOS = (
    "astronaut.png brick.png camera.png cell.png chelsea.png clock_motion.png coffee.png coins.png grass.png "
    "gravel.png hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png page.png retina.jpg rocket.jpg text.png"
).split()
EDITS = [(1, 90), (1, 70), (1, 30), (0.5, None), (0.75, 75), (1.5, 75), (2, None)]  # the scale, and the JPEG quality
COPIES = 280  # in each set, at most
FEATURELESS = 8  # grey levels: a picture whose standard deviation is lower is sky, a wall or the dark
Labelled = tuple[int, np.ndarray]


def tiles(side: int) -> Iterator[Labelled]:
    "Squares that do not overlap, cut from twenty photographs and labelled by them."
    photos = [np.asarray(Image.open(Path(skimage.data.data_dir, name)).convert("RGB")) for name in PHOTOS]
    for label, photo in enumerate([*photos, *load_sample_images().images]):
        for row, column in np.ndindex(photo.shape[0] // side, photo.shape[1] // side):
            yield label, photo[row * side : (row + 1) * side, column * side : (column + 1) * side]


def digits() -> Iterator[Labelled]:
    data = load_digits()
    for label, pixels in zip(data.target, data.images, strict=True):
        yield label, np.asarray(Image.fromarray((pixels * 15).astype("uint8")).resize((32, 32)))


def write(folder: Path, pictures: list[Labelled]) -> pd.DataFrame:
    "Half of the pictures are for validation, with edited copies of some of the others."
    rng, rows = np.random.default_rng(0), []
    for n, index in enumerate(rng.permutation(len(pictures))):
        label, pixels = pictures[index]
        (image := Image.fromarray(pixels)).save(folder / f"{n}.png", compress_level=1)
        rows.append((f"{n}.png", str(label), n % 2 == 1, "original"))
        if n % 2 == 0 and n < min(2 * COPIES, len(pictures) / 2):
            scale, quality = EDITS[n // 2 % len(EDITS)]
            name = f"copy{n}.{'jpg' if quality else 'png'}"
            image.resize((int(image.width * scale),) * 2).save(folder / name, quality=quality)
            rows.append((name, str(label), True, "plain" if np.std(image.convert("L")) < FEATURELESS else "copy"))
    return pd.DataFrame(rows, columns=["file", "label", "is_valid", "kind"])


def by_check_data(folder: Path, df: pd.DataFrame) -> pd.Series:
    "Whether each picture is named, as a leak or for its label."
    dls = ImageDataLoaders.from_df(df, folder, valid_col="is_valid", item_tfms=Resize(16), num_workers=0)
    learn = Learner(dls, torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, dls.c)))
    with learn.no_bar():
        named = learn.check_data().bad_items.query("code in ['split-leak', 'label-suspect']")
    return df.index.to_series().isin(named["item"])


def by_hash(hash_of: Callable, most_bits: int) -> Callable[[Path, pd.DataFrame], pd.Series]:
    "Names a validation picture whose hash differs from that of a training picture in at most `most_bits`."

    def named(folder: Path, df: pd.DataFrame) -> pd.Series:
        bits = np.array([hash_of(Image.open(folder / file)).hash.ravel() for file in df.file], np.float32)
        train = bits[~df.is_valid]
        return df.is_valid & ((bits @ (1 - train.T) + (1 - bits) @ train.T).min(1) <= most_bits)

    return named


METHODS = {
    "`check_data`": by_check_data,
    "`phash`, equal": by_hash(imagehash.phash, 0),
    "`phash`, within 4 bits": by_hash(imagehash.phash, 4),
    "`dhash`, within 4 bits": by_hash(imagehash.dhash, 4),
}


def row(name: str, df: pd.DataFrame) -> None:
    originals, copies, plain = (df[df.kind == kind] for kind in ("original", "copy", "plain"))
    cells = [f"{copies[method].mean():.1%}; {originals[method].sum()}" for method in METHODS]
    print(f"| {name} | {len(originals):,} | {len(copies):,} | {' | '.join(cells)} |", flush=True)
    if name == "All":
        print(f"\nOf {len(plain)} copies of featureless pictures:", plain[list(METHODS)].mean().round(2).to_dict())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"| Pictures | Originals | Copies | {' | '.join(METHODS)} |\n{'| --- ' * (len(METHODS) + 3)}|")
    sets = {f"Photographs, {side} pixels": tiles(side) for side in (128, 64, 48, 32)} | {"Digits, 32 pixels": digits()}
    results = []
    for name, pictures in sets.items():
        with tempfile.TemporaryDirectory() as folder:
            df = write(Path(folder), list(pictures))
            results.append(df.assign(**{method: named(Path(folder), df) for method, named in METHODS.items()}))
        row(name, results[-1])
    row("All", pd.concat(results))
