"""Write one HTML page on a run: its curves, evaluations, goodput, restarts and keys.

maxloom report run_name=demo
maxloom report run_name=demo 'report_runs=[wider,/elsewhere/longer]' report_path=compared.html
"""

from typing import Any

from MaxText import console, storage, tokenizer
from MaxText.errors import Refusal
from MaxText.pyconfig import Config, Request, load
from MaxText.store.run_store import RunStore
from MaxText.telemetry.files import EVENTS, METRICS, SAMPLES, read_records
from MaxText.telemetry.history import Run
from MaxText.telemetry.report import render

MAIN_KEYS = ("run_name", "base_output_directory", "report_runs", "report_path")


def run(request: Request) -> None:
    config = load(request)
    folders = _folders(config)
    names = [folder.path.name for folder in folders]
    runs = [_read(folder, ambiguous=names.count(folder.path.name) > 1) for folder in folders]
    named_page = config.telemetry.report_path
    page = storage.locate(named_page) if named_page else folders[0].path / "report.html"
    storage.check_replaceable(page, "report_path", rb"<!doctype html>.*Content-Security-Policy.*<title>")
    try:
        storage.write(page, render(runs, load(Request()).flat()).encode(errors="replace"))
    except OSError as error:
        raise Refusal(f"{page} cannot be written: {storage.reason(error)}. Set report_path to another file.") from None
    console.say(f"Wrote {page}")


def _folders(config: Config) -> list[RunStore]:
    """Returns the runs to show, each once. A bare name is sought under base_output_directory first."""
    others = config.telemetry.report_runs
    parent = storage.locate(config.run.base_output_directory)
    folders = [RunStore.named(config.run)] if config.run.run_name or not others else []
    for name in others:
        is_run_name = "/" not in name and ((parent / name).exists() or not storage.locate(name).exists())
        folders.append(RunStore(parent / name if is_run_name else storage.locate(name)))
    return list(dict.fromkeys(folders))


def _read(folder: RunStore, ambiguous: bool) -> Run:
    """Returns a run's files. It is labelled with its whole path if another run has the same name."""
    if not folder.config.exists():
        raise Refusal(f"There is no run in {folder.path}. Check run_name, report_runs and base_output_directory.")
    name = str(folder.path) if ambiguous else folder.path.name
    records, events, samples = (read_records(folder.path / file) for file in (METRICS, EVENTS, SAMPLES))
    keys = folder.readable_keys()
    return Run(name, records, events, keys, samples, _tokens_of(folder, keys))


def _tokens_of(folder: RunStore, keys: dict[str, Any]) -> str:
    """Returns what tells a run's tokens from others. A run on token ids may keep no tokenizer, and has only a size."""
    try:
        kept = tokenizer.load_saved(folder.tokenizer)
    except (ValueError, KeyError):  # With a damaged one, the run is like no other.
        return str(folder.path)
    return tokenizer.digest(kept) if kept else f"{keys.get('vocab_size')} ids"
