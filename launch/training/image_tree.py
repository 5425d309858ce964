"""Finds the parts, classes and images of a tree of folders, and accounts for all that it leaves out."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from layerwise.errors import LayerwiseError
from layerwise.launch.training import pixels
from layerwise.launch.training.image_files import is_clutter
from layerwise.plan.text import counted

_TRAIN_WORDS = ("train", "training")
_TEST_WORDS = ("val", "validation", "valid", "validate", "dev", "eval", "evaluation", "test", "testing")  # best first
_PART = re.compile(rf"(.*?)(?<![a-z])({'|'.join(_TRAIN_WORDS + _TEST_WORDS)})((?:[^a-z]|set|data|im).*|)")
_FILLER = re.compile(r"([\W\d_]|set|data|images?|imgs?|split)*")
_PHOTOS = (".heic", ".heif", ".avif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg", ".psd", ".exr")


class ListedImage(NamedTuple):
    name: str  # below its part, with accents composed: the same on any machine, and the order of the images
    path: str
    kind: str  # its class


@dataclass(frozen=True)
class Tree:
    train: list[ListedImage]
    test: list[ListedImage]
    classes: list[str]
    notes: list[str]  # what was found, and what was left out


def find_parts(root: Path) -> tuple[Path, Path | None] | None:
    """The training and the test folder, if `root` has such: `Train` and `Val`, or `cars_train` and `cars_test`."""
    folders = _subfolders(root)
    named = {folder: match for folder in folders if (match := _PART.fullmatch(folder.name.casefold()))}
    found = []
    for train, (before, word, after) in ((folder, match.groups()) for folder, match in named.items()):
        if word not in _TRAIN_WORDS:
            continue
        plain = _FILLER.fullmatch(before + after)
        tests = sorted(
            (_TEST_WORDS.index(other[2]), folder)
            for folder, other in named.items()
            if other[2] in _TEST_WORDS
            and ((other[1], other[3]) == (before, after) or (plain and _FILLER.fullmatch(other[1] + other[3])))
        )
        # A folder of images that is named "train", beside "bus" and "car", is a class.
        if tests or (plain and (len(folders) == 1 or (_subfolders(train) and not _all_hold_images(folders)))):
            if len(tests) > 1 and tests[0][0] == tests[1][0]:
                raise LayerwiseError(f"Both {tests[0][1]} and {tests[1][1]} look like the test folder. Rename one.")
            found.append((train, tests[0][1] if tests else None))
    if len(found) > 1:
        raise LayerwiseError(f"Both {found[0][0]} and {found[1][0]} look like the training folder. Rename one.")
    return found[0] if found else None


def read_tree(root: Path) -> Tree:
    """`train/CLASS/*` with `val/CLASS/*`, or `CLASS/*`. Without a test folder, every tenth image is held out."""
    parts = find_parts(root)
    if parts is None and len(inner := _subfolders(root)) == 1 and (parts := find_parts(inner[0])):
        root = inner[0]  # the folder that an archive unpacks to
    _check_links(_entries(root)[0])
    top, test_top = parts or (root, None)
    walk = _Walk()
    walk.unused += [folder for folder in _subfolders(root) if parts and folder not in parts]
    top = _unwrapped(top)
    train = walk.part(top)
    classes = sorted({item.kind for item in train})
    _check_classes(top, classes, walk, bool(parts))
    if test_top is None:
        train, test = [item for at, item in enumerate(train) if at % 10], train[::10]
        source = "every tenth of those, held out"
    else:
        source = str(test_top := _unwrapped(test_top))
        test = _in_classes(walk.part(test_top), classes, test_top, top)
    notes = [f"Training images: {top}", f"Test images: {source}", *walk.notes()]
    return Tree(train, test, classes, notes)


def _check_classes(top: Path, classes: list[str], walk: "_Walk", is_part: bool) -> None:
    for folder, skipped in walk.barren.items():
        # An empty folder may be a disk that is not mounted. Among bare classes, one of other files is no class.
        if is_part or any(end in _PHOTOS for end in skipped) or (classes and not any(folder.iterdir())):
            holds = f"only {_tally(skipped)}" if skipped else "nothing"
            raise LayerwiseError(
                f"The class folder {folder} has no image that can be read: it holds {holds}. Fill it with images "
                "such as JPEG or PNG, or move it away."
            )
    if not classes and (is_part or _all_hold_images([top])):
        raise LayerwiseError(f"{top} has no images in class folders. Give each class its own folder there.")
    if not classes:
        raise LayerwiseError(
            f"Found no data set in {top}. It must hold unpacked CIFAR-10 or CIFAR-100, the four MNIST-format files, "
            "or images as train/CLASS/* and val/CLASS/*. Nothing is downloaded."
        )
    if len(classes) < 2:
        raise LayerwiseError(
            f"{top} has images of one class only, {classes[0]}. Give each class its own folder, or name the folder "
            "that holds them."
        )
    if not is_part:
        folders = [folder for folder in _subfolders(top) if folder not in walk.barren]
        inner = [{_folded(each.name) for each in _subfolders(folder)} for folder in folders]
        if len(shared := sorted(set.intersection(*inner))) > 1 and not _all_hold_images(folders):
            raise LayerwiseError(
                f"{folders[0]} and {folders[1]} both hold the folders {shared[0]} and {shared[1]}, so it is unclear "
                "which are the classes. Arrange the images as train/CLASS/*, and any test images as val/CLASS/*."
            )


def _in_classes(items: list[ListedImage], classes: list[str], test_top: Path, top: Path) -> list[ListedImage]:
    """The test images, under the training set's spelling of each class."""
    if not items:
        raise LayerwiseError(f"{test_top} has no images in class folders. Sort them into folders, as in {top}.")
    alike = Counter(map(_folded, classes))
    loose = {_folded(name): name for name in classes if alike[_folded(name)] == 1}
    spelled = {name: name for name in classes}
    for kind in sorted({item.kind for item in items} - set(classes)):
        if _folded(kind) not in loose:
            raise LayerwiseError(f"The class {kind} is in {test_top} but not in {top}. Check both folders.")
        spelled[kind] = loose[_folded(kind)]
    return [item._replace(kind=spelled[item.kind]) for item in items]


class _Walk:
    def __init__(self) -> None:
        self.skipped: Counter[str] = Counter()  # files, by extension
        self.loose = self.clutter = 0
        self.unused: list[Path] = []
        self.barren: dict[Path, Counter[str]] = {}  # class folders without an image, and what they hold

    def part(self, top: Path) -> list[ListedImage]:
        items: list[ListedImage] = []
        owners = {top.resolve(): top}  # of each real folder, so that links make no loop and no second copy
        for entry in self._kept(top):
            if entry.is_dir():
                skipped: Counter[str] = Counter()
                paths = list(self._images(Path(entry), Path(entry), owners, skipped))
                start, kind = len(str(Path(entry))) - len(entry.name), _composed(entry.name)
                items += [ListedImage(_composed(path[start:]), path, kind) for path in paths]
                self.skipped += skipped
                if not paths:
                    self.barren[Path(entry)] = skipped
            elif _is_image(entry):
                self.loose += 1
            else:
                self.skipped[_extension(entry.name)] += 1
        return sorted(items)

    def _images(self, folder: Path, owner: Path, owners: dict[Path, Path], skipped: Counter[str]) -> Iterable[str]:
        if (real := folder.resolve()) in owners:
            if owners[real] != owner:
                raise LayerwiseError(f"{folder} and {owners[real]} lead to the same images by a link. Remove one.")
            return
        owners[real] = owner
        for entry in self._kept(folder):
            if entry.is_dir():
                yield from self._images(Path(entry), owner, owners, skipped)
            elif _is_image(entry):
                yield entry.path
            else:
                skipped[_extension(entry.name)] += 1

    def _kept(self, folder: Path) -> list[os.DirEntry[str]]:
        entries, clutter = _entries(folder)
        self.clutter += clutter
        _check_links(entries)
        return entries

    def notes(self) -> list[str]:
        skipped = [
            f"{counted(self.skipped.total(), 'file')} of other kinds ({_tally(self.skipped)})" * bool(self.skipped),
            f"{counted(self.loose, 'image')} outside any class folder" * bool(self.loose),
            f"{counted(self.clutter, 'hidden or system item')}" * bool(self.clutter),
        ]
        notes = [f"Skipped: {'; '.join(filter(None, skipped)) or '0 files'}"]
        if unused := [*self.unused, *self.barren]:
            notes.append(f"Folders not used: {some(map(str, unused))}")
        return notes


def some(names: Iterable[str], most: int = 20) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + f" and {len(listed) - most:,} more" * (len(listed) > most)


def _entries(folder: Path) -> tuple[list[os.DirEntry[str]], int]:
    """The user's own, in order, and the number of others."""
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: entry.name)
    kept = [entry for entry in entries if not is_clutter(entry.name)]
    return kept, len(entries) - len(kept)


def _check_links(entries: list[os.DirEntry[str]]) -> None:
    for entry in entries:
        if entry.is_symlink() and not Path(entry).exists():
            raise LayerwiseError(
                f"{entry.path} is a link to {Path(entry).readlink()}, which is not there. Mount or restore that, or "
                "remove the link."
            )


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder)[0] if entry.is_dir()]


def _all_hold_images(folders: list[Path]) -> bool:
    return all(any(map(_is_image, _entries(folder)[0])) for folder in folders)


def _unwrapped(folder: Path) -> Path:
    """`train/train/`, as an archive leaves it that is unpacked into a folder of its own name."""
    inner = _subfolders(folder)
    return inner[0] if [each.name for each in inner] == [folder.name] and not _all_hold_images(inner) else folder


def _is_image(entry: os.DirEntry[str]) -> bool:
    return _extension(entry.name) in pixels.formats() and entry.is_file()


def _extension(name: str) -> str:
    return name[name.rfind(".") :].lower() if "." in name else "without an extension"


def _tally(files: Counter[str]) -> str:
    return some((f"{count:,} {end}" for end, count in files.most_common()), 5)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _folded(name: str) -> str:
    return _composed(name).casefold().strip()
