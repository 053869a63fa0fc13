"""What a run keeps so that its data stays the same: the commit of a hub data set, and the chat template's date."""

import datetime
import re
from collections.abc import Sequence

from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.corpus import Corpus, chat_encoder_in
from MaxText.pyconfig.sections.data import DataKeys
from MaxText.store.run_store import Record, RunStore


class _KeptCommit(Record):
    """The commit that these two keys named when the run began."""

    FILE = "hub_revision.json"
    IF_REMOVED = "set hf_revision to the commit that the run began with"

    commit: str
    hf_path: str
    hf_revision: str


class _FirstDay(Record):
    """The date that a run's chat template sees."""

    FILE = "template_date.json"
    IF_REMOVED = "the chat template sees today's date, which changes the run's tokens"

    date: datetime.date


def hub_revision(spec: DataSpec) -> str:
    """Returns the commit that the run has kept for these keys, or else `hf_revision`."""
    kept = spec.resumed.read(_KeptCommit) if spec.resumed else None
    if kept and (kept.hf_path, kept.hf_revision) == (spec.keys.hf_path, spec.keys.hf_revision):
        return kept.commit
    return spec.keys.hf_revision


def template_date(spec: DataSpec) -> datetime.date:
    """Returns the day on which the run began."""
    kept = spec.resumed.read(_FirstDay) if spec.resumed else None
    return kept.date if kept else datetime.date.today()


def keep(run: RunStore, keys: DataKeys, corpora: Sequence[Corpus]) -> None:
    """Writes both records. With a later commit or another date, a resumed run would read other tokens."""
    paths = [corpus.files[0].path for corpus in corpora if corpus.files[0].format == "hf"]
    if paths and (found := re.search(r"hf://datasets/[^@]+@([0-9a-f]{40})/", paths[0])):
        run.write(_KeptCommit(commit=found[1], hf_path=keys.hf_path, hf_revision=keys.hf_revision))
    chat = chat_encoder_in(corpora)
    if chat and chat.template.today:
        run.write(_FirstDay(date=chat.template.today))
