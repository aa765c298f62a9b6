"""Grouping result records by the settings in which they differ, and the statistics of each group."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from math import isfinite
from statistics import fmean, median, stdev
from typing import Any

from iarap.evaluation.labels import (
    METRIC_LABELS,
    decapitalize_label,
    format_setting_label,
    format_value_label,
)
from iarap.evaluation.records import ResultRecord
from iarap.runs.provenance import UNKNOWN_VERSION, CodeVersion, list_package_changes, list_source_changes

METHOD_KEYS = ("mesh", "model.name", "preset_name", "code")  # the settings that identify a method
SHORT_KEY_NAMES = {"model.name": "model", "preset_name": "preset"}  # for CSV headers and file names
# The settings whose part of a group's label is not "{name} {value}".
LABEL_TEMPLATES = {"mesh": "{value}", "model.name": "{value}", "steps": "{value} steps"}
MAX_GROUPS_PER_PAGE = 10  # the number of series colors
MAX_STEM_PART_LENGTH = 80  # characters of a task name or a label in a file name


def group_items_by_key[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Partition `items` by `key`, in order of first occurrence."""
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def is_number(value: Any) -> bool:
    """Return whether `value` is an int or a float. A bool is neither."""
    return type(value) in (int, float)


def get_metric_names(records: list[ResultRecord]) -> list[str]:
    """Return the keys of `METRIC_LABELS` that occur in the metrics of `records`, in column order."""
    return [name for name in METRIC_LABELS if any(name in record.metrics for record in records)]


@dataclass
class RecordGroup:
    """Records that differ only in their task and their seed.

    Attributes:
        settings: This group's value of each setting that distinguishes the groups.
        records: The records, including those of failed runs.
    """

    settings: dict[str, Any]
    records: list[ResultRecord]

    def format_label(self, *excluded_keys: str) -> str:
        """Format the `settings` that are not in `excluded_keys` as a comma-separated label."""
        parts: list[str] = []
        for key, value in self.settings.items():
            if key in excluded_keys or value is None:
                continue
            name = format_setting_label(key)
            if parts:
                name = decapitalize_label(name)
            template = LABEL_TEMPLATES.get(key, "{name} {value}")
            parts.append(template.format(name=name, value=format_value_label(key, value)))
        return ", ".join(parts)

    def _collect_values_by_task(self, metric: str) -> list[list[float]]:
        """Return the finite values of `metric`: a list for each task, with a value for each seed."""

        def has_finite_value(record: ResultRecord) -> bool:
            return is_number(record.metrics.get(metric)) and isfinite(record.metrics[metric])

        records_by_task = group_items_by_key(
            filter(has_finite_value, self.records), lambda record: record.task
        )
        return [[record.metrics[metric] for record in records] for records in records_by_task]

    def statistics(self, metric: str) -> tuple[float | None, float | None]:
        """Compute the mean and the standard deviation of `metric` over seeds, each averaged over tasks.

        The mean is None if `metric` has no finite value. The standard deviation is None if no task has more
        than one seed.
        """
        values_by_task = self._collect_values_by_task(metric)
        means = [fmean(values) for values in values_by_task]
        stds = [stdev(values) for values in values_by_task if len(values) > 1]
        return fmean(means) if means else None, fmean(stds) if stds else None

    def median(self, metric: str) -> float | None:
        """Compute the median of `metric` over seeds, then over tasks. Return None if no value is finite."""
        medians = [median(values) for values in self._collect_values_by_task(metric)]
        return median(medians) if medians else None

    def filter_records_by_task(self, task: str) -> RecordGroup:
        return RecordGroup(self.settings, [record for record in self.records if record.task == task])

    @property
    def tasks(self) -> list[str]:
        return sorted({record.task for record in self.records})

    @property
    def is_successful(self) -> bool:
        """Whether every run in `records` finished and satisfied its handle constraints."""
        return all(record.status == "ok" for record in self.records)

    @property
    def status_summary(self) -> str:
        """The number of finished runs, followed by the count of each status other than `ok`.

        The formats are `18` and `16 of 18: 2 failed`. A run with the status `unmet` counts as finished, and
        is included in the mean.
        """
        counts = Counter(record.status for record in self.records)
        scored_count = counts["ok"] + counts["unmet"]
        summary = str(scored_count)
        if scored_count != len(self.records):
            summary += f" of {len(self.records)}"
        problems = [f"{count} {status}" for status, count in counts.items() if status != "ok"]
        if problems:
            summary += f": {', '.join(problems)}"
        return summary


def _find_varied_keys(records: list[ResultRecord]) -> list[str]:
    """Find the method keys that vary among `records`, then the settings that vary within one method.

    A setting that differs only between methods is implied by the method, and is omitted. If nothing varies,
    the result is one method key, so that the single group has a label.
    """

    def is_setting_varied(key: str, subset: list[ResultRecord]) -> bool:
        return len({repr(record.settings.get(key)) for record in subset}) > 1

    methods = group_items_by_key(
        records, lambda record: tuple(record.settings.get(key) for key in METHOD_KEYS)
    )
    other_keys = dict.fromkeys(key for record in records for key in record.settings if key not in METHOD_KEYS)
    varied_keys = [key for key in METHOD_KEYS if is_setting_varied(key, records)]
    varied_keys += [key for key in other_keys if any(is_setting_varied(key, method) for method in methods)]
    return varied_keys or [next(key for key in METHOD_KEYS if key in records[0].settings)]


def group_records(records: list[ResultRecord]) -> list[RecordGroup]:
    """Group `records` by the settings in which they differ, sorted by the values of those settings.

    Runs with equal task, seed and settings but different source code are not additional seeds. If `records`
    contains such runs, each record's `source_digest` is added to its settings under the key `code`.
    """
    jobs = group_items_by_key(records, lambda record: repr((record.task, record.seed, record.settings)))
    if any(len({record.source_digest for record in job}) > 1 for job in jobs):
        for record in records:
            record.settings["code"] = record.source_digest
    keys = _find_varied_keys(records)

    def get_sort_key(record: ResultRecord) -> tuple[Any, ...]:
        """Return a key for `record` that sorts numeric settings by value, before all other values as text."""
        values = (record.settings.get(key) for key in keys)
        return tuple((0, value, "") if is_number(value) else (1, 0, str(value)) for value in values)

    return [
        RecordGroup({key: members[0].settings.get(key) for key in keys}, members)
        for members in group_items_by_key(sorted(records, key=get_sort_key), get_sort_key)
    ]


def flatten_records(groups: list[RecordGroup]) -> list[ResultRecord]:
    return [record for group in groups for record in group.records]


def get_task_names(groups: list[RecordGroup]) -> list[str]:
    return sorted({record.task for record in flatten_records(groups)})


def paginate_task[T](task: str, items: list[T]) -> Iterator[tuple[str, list[T]]]:
    """Split the `items` of `task` into pages, and yield (name for file stems, items) for each page."""
    task_name = re.sub(r"\W+", "_", task)[-MAX_STEM_PART_LENGTH:]
    for page_number, page in enumerate(batched(items, MAX_GROUPS_PER_PAGE, strict=False), 1):
        page_name = task_name if page_number == 1 else f"{task_name}_{page_number}"
        yield page_name, list(page)


def paginate_groups(groups: list[RecordGroup]) -> Iterator[tuple[str, list[RecordGroup]]]:
    """Yield the pages of each task, as `paginate_task` does, with the groups restricted to that task."""
    for task in get_task_names(groups):
        yield from paginate_task(
            task, [group.filter_records_by_task(task) for group in groups if task in group.tasks]
        )


def _list_result_versions(groups: list[RecordGroup]) -> list[CodeVersion]:
    """List the code versions of the records in `groups` that have metrics."""
    return [version for record in flatten_records(groups) if record.metrics for version in record.versions]


def find_changed_modules(groups: list[RecordGroup]) -> list[str]:
    """Find the modules whose version differs among the results in `groups`."""
    return list_source_changes(_list_result_versions(groups))


def build_version_warnings(groups: list[RecordGroup]) -> list[str]:
    """Return warnings if the results in `groups` may come from different source code or package versions."""
    versions = _list_result_versions(groups)
    result_count = sum(1 for record in flatten_records(groups) if record.metrics)
    warnings = []
    if changed_modules := list_source_changes(versions):
        warnings.append(
            f"These results come from different code: {', '.join(changed_modules)}. The Code column gives "
            "the version of each. Rerun the sweep to obtain all results from one version."
        )
    elif UNKNOWN_VERSION in versions and result_count > 1:
        warnings.append("These runs record no version, so they may come from different code.")
    if changed_packages := list_package_changes(versions):
        warnings.append(f"These results come from different package versions: {', '.join(changed_packages)}.")
    return warnings
