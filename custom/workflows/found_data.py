"""What a training run knows of its data before anything is decoded."""

import logging
from pathlib import Path

from custom.data.label_map import label_meanings, unmapped_notice, unusable
from custom.data.labels import MAX_CLASSES, LabelledSet, read_labelled_set
from custom.data.scan import Failed
from custom.errors import InputError
from custom.workflows.folders import TrainingFolders
from custom.workflows.preparation import refuse_unreadable

logger = logging.getLogger(__name__)


class FoundData:
    """The target set and the source set, known from their headers alone.

    Args:
        maps_labels: the method needs the source's labels in the target's terms.
    """

    def __init__(
        self,
        folders: TrainingFolders,
        normal_class: str | None,
        uses_source: bool = False,
        label_map: dict[str, list[str]] | None = None,
        maps_labels: bool = False,
    ) -> None:
        folders.generate_if_asked()
        self.target = _read(folders.dataset, "The target set")
        self.source = _read(folders.source, "The source set") if uses_source and folders.source else None
        self.classes = self.target.classes
        if len(self.classes) < 2:
            raise InputError(f"The target set has one class, {self.classes[0]!r}. A classifier needs two or more.")
        if self.source is not None and len(self.source.classes) < 2:
            raise InputError(
                f"The source set has one class, {self.source.classes[0]!r}. A model would then tell the classes "
                "apart by where a picture came from, and the weights have nothing to learn. Add examples of a "
                "second class, such as normal scans, or use --method nosrc."
            )
        self.normal_class = _normal_class(self.classes, normal_class)
        self.normal = None if self.normal_class is None else self.classes.index(self.normal_class)
        self.takes = "volumes" if self.target.holds_volumes else "slices"
        self.source_classes = self.source.classes if self.source else []
        source_normal = _normal_class(self.source_classes, None)
        self.source_normal = None if source_normal is None else self.source_classes.index(source_normal)
        self.source_holds_volumes = self.source is not None and self.source.holds_volumes
        self.phantom = any(case.scan.phantom for case in self.target.cases)
        self.meanings = label_meanings(self.source_classes, self.classes, label_map or {}) if self.source else None
        self.unmapped = []
        if self.meanings is not None and maps_labels:
            self.unmapped = unusable(self.source_classes, self.meanings)
        self.trains_on_source = self.unmapped != self.source_classes
        if self.unmapped:
            logger.warning("%s", unmapped_notice(self.unmapped, self.classes))


def _read(location: Path, title: str) -> LabelledSet:
    labelled = read_labelled_set(location)
    if len(labelled.classes) > MAX_CLASSES:
        raise InputError(f"{title} has over {MAX_CLASSES} classes. Its folders must be classes, not patients.")
    problems = [
        f"{case.name}: {case.scan.rejection or case.scan.doubts[-1]}"
        for case in labelled.cases
        if isinstance(case.scan.rejection, Failed) or case.scan.damaged
    ]
    refuse_unreadable(problems, title)
    return labelled


def _normal_class(classes: list[str], given: str | None) -> str | None:
    names = ("normal", "healthy") if given is None else (str(given).casefold(),)
    found = next((name for name in classes if name.casefold() in names), None)
    if given is not None and found is None:
        raise InputError(f"--normal_class {given} is not a class. Choose from: {', '.join(classes)}.")
    return found
