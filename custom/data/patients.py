"""Work out which cases belong to one patient."""

from collections import Counter
from collections.abc import Hashable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from custom.data.grouping import grouped
from custom.data.label_files import plain_form
from custom.data.labels import Case


def patient_numbers(
    cases: Sequence[Case], contents: Sequence[str] = (), duplicates: Sequence[tuple[int, int]] = ()
) -> list[int]:
    """A number from 1 for each case's patient.

    Cases are one patient's when the user names the same patient, when DICOM tags give the same patient
    or study, when `contents` (digests of their pixels) are equal, or when `duplicates` pairs them. A tag
    that a large part of the named patients share is an anonymiser's placeholder, and links nobody.
    """
    names = [plain_form(case.patient) for case in cases]
    linked = DisjointSet(range(len(cases)))
    most_names = max(2, len(set(names)) // 4)
    marks: list[Sequence[Hashable]] = [
        [case.scan.patient_key for case in cases],
        [case.scan.study_uid for case in cases],
        names,
        contents,
    ]
    for mark in marks:
        for sharers in grouped((index for index, value in enumerate(mark) if value), mark.__getitem__):
            if mark is contents or len({names[index] for index in sharers}) <= most_names:
                for index in sharers[1:]:
                    linked.merge(sharers[0], index)
    for pair in duplicates:
        linked.merge(*pair)
    numbers: dict[int, int] = {}
    return [numbers.setdefault(linked[index], len(numbers) + 1) for index in range(len(cases))]


def patients_by_class(cases: Sequence[Case]) -> Counter[str]:
    return Counter(label for label, _ in {*zip((case.label for case in cases), patient_numbers(cases), strict=True)})
