"""Write one HTML page on a run: its curves, evaluations, goodput, restarts and keys.

maxloom report run_name=demo
maxloom report run_name=demo 'report_runs=[wider,/elsewhere/longer]' report_path=compared.html
maxloom report 'report_runs=[rates/*]' report_path=rates.html
"""

import os

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.experiments.runs import find_runs, read_run
from MaxText.pyconfig import Config, Request, load
from MaxText.store.run_store import RunStore
from MaxText.telemetry.report import START, render

MAIN_KEYS = ("run_name", "base_output_directory", "report_runs", "report_path")


def run(request: Request) -> None:
    config = load(request)
    folders = _folders(config)
    runs = list(map(read_run, folders, _labels(folders)))
    named_page = config.telemetry.report_path
    page = storage.locate(named_page) if named_page else folders[0].path / "report.html"
    storage.check_replaceable(page, "report_path", START)
    try:
        storage.write(page, render(runs, load(Request()).flat()).encode(errors="replace"))
    except OSError as error:
        raise Refusal(f"{page} cannot be written: {storage.reason(error)}. Set report_path to another file.") from None
    console.say(f"Wrote {page}")


def _folders(config: Config) -> list[RunStore]:
    """Returns the runs to show, each once."""
    others = config.telemetry.report_runs
    folders = [RunStore.named(config.run)] if config.run.run_name or not others else []
    if folders and not folders[0].config.exists():
        raise _absent(folders[0].path)
    for name in others:
        found = find_runs(name, config.run.base_output_directory)
        if not found:
            raise _absent(name if "/" in name else storage.locate(config.run.base_output_directory) / name)
        folders += found
    return list(dict.fromkeys(folders))


def _absent(place: object) -> Refusal:
    return Refusal(f"There is no run in {place}. Check run_name, report_runs and base_output_directory.")


def _labels(folders: list[RunStore]) -> list[str]:
    """Runs that have the same name, as the trials of a sweep do, are told apart by their paths."""
    names = [folder.path.name for folder in folders]
    if len(set(names)) == len(names):
        return names
    paths = [str(folder.path) for folder in folders]
    common = os.path.commonprefix(paths).rpartition("/")[0]
    return [path.removeprefix(f"{common}/") for path in paths]
