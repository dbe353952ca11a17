"""Writes small logs, and returns what was read from them in a comparable form."""

from ccformer.data.preparation.pipeline import prepare_log
from ccformer.data.preparation.summary import format_summary
from ccformer.data.source import LogSource
from ccformer.features.events import decode_actions


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def prepare_files(directory, *events, **options):
    invalid_rows_file = directory / "_invalid_rows.jsonl"
    source = LogSource(events=events, invalid_rows_file=invalid_rows_file, **options)
    return prepare_log(source, directory / "home")


def prepare_text(directory, content, name="events.csv", **options):
    return prepare_files(directory, write_file(directory / name, content), **options)


def prepare_items(directory, content, name="items.csv", **options):
    return prepare_files(directory, items=write_file(directory / name, content), **options)


def list_rows(log):
    """Return sorted (user, item, time, actions) tuples."""
    return sorted(
        (user, item, time, tuple(sorted(decode_actions(mask, log.info.actions))))
        for span, users in log.iter_chunks()
        for user, item, time, mask in zip(
            log.users.get_ids(users),
            log.items.get_ids(log.items.find_indices(log.rows["item"][span])),
            log.rows["time"][span].tolist(),
            log.rows["actions"][span].tolist(),
            strict=True,
        )
    )


def get_records_by_id(entities):
    return dict(zip(entities.get_ids(), entities.get_records(), strict=True))


def parse_summary(log):
    return {line[:17].strip(): line[17:] for line in format_summary(log).splitlines()}
