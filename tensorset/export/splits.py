"""Dividing tasks among training, validation and testing."""

from collections.abc import Collection

from tensorset.store.ids import content_id

SPLITS = ("train", "valid", "test")


def split_of(task_id: str, held_out: Collection[str] = ()) -> str:
    """A tenth of all tasks is `valid` and a tenth `test`, by a digest of the id alone.

    So a task keeps its split as the dataset grows. With `held_out` tasks, those are the test.
    """
    if task_id in held_out:
        return "test"
    tenth = int(content_id(f"split:{task_id}"), 16) % 10
    if tenth == 0 and not held_out:
        return "test"
    return "valid" if tenth == 1 else "train"
