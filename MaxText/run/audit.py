"""Reads all of a run's data once, and reports its size, its copies and its overlap with what is evaluated."""

import array
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from MaxText import console, storage
from MaxText.data import forecast
from MaxText.data.audit.copies import NO_COPY
from MaxText.data.audit.overlap import Overlap
from MaxText.data.audit.scan import Findings, Scan
from MaxText.data.build import screening
from MaxText.data.build.loaders import open_splits
from MaxText.data.build.spec import DataSpec
from MaxText.data.build.split import Split
from MaxText.data.corpus.cache import progress_bar
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.tokenize import tokenize_entries
from MaxText.errors import Refusal
from MaxText.parallel import runtime
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Config, Request
from MaxText.run import inspection
from MaxText.run.config import config_for_training
from MaxText.training import phases

_LONE_SOURCE = "train"
_EXAMPLES = 3
_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
_KINDS = {"exact_duplicates": "exact copy", "near_duplicates": "near copy", "repetitive": "repetitive"}


class _Source:
    """One source, after it has been read."""

    def __init__(self, split: Split, corpus: Corpus, overlap: Overlap | None) -> None:
        tokenizer = split.encoder.tokenizer if split.encoder else None
        self.scan = Scan(corpus, tokenizer, finds_near=True, overlap=overlap)
        self.has_bytes = tokenizer is not None
        sizes = array.array("q")
        documents = array.array("I")
        with progress_bar(corpus.size) as bar:
            for entry in tokenize_entries(corpus, self.scan.entries(), split.encoder, split.workers):
                sizes.extend(len(document.tokens) for document in entry.documents)
                documents.append(len(entry.documents))
                if len(documents) % 256 == 0:
                    bar.update(int(entry.progress * corpus.size) - bar.n)
        self.sizes = np.array(sizes)  # Of each document. A record of ids may hold several.
        self.findings: Findings = self.scan.findings()
        keys = split.spec.keys
        self.is_left_out = np.zeros(len(documents), bool)
        for chosen in self.findings.left_out(keys.deduplicate, keys.decontaminate).values():
            self.is_left_out |= chosen
        self.kept_sizes = self.sizes[~np.repeat(self.is_left_out, documents)]


def audit_data(request: Request) -> dict[str, Any]:
    """Carries out `audit_data`, and returns what its output file holds."""
    config = config_for_training(inspection.with_keys_of_run(request))
    if path := config.inspect.audit_output_file:
        storage.check_replaceable(storage.locate(path), "audit_output_file", rb'{\s*"sources": {')
    if config.data.dataset_type == "synthetic":
        raise Refusal("Synthetic data has no documents to audit. Name files with grain_train_files or data_mixture.")
    reached, plans, steps = phases.plan_phases(config, _devices(config))
    specs = DataSpec.of_phases([phase.config for phase in reached])
    splits = [training for training, _ in open_splits(specs, plans, evaluated=False, screens=False)]
    corpora = splits[0].all_phases.corpora
    evaluated = screening.Evaluated(specs[0], corpora, splits[0].encoder.tokenizer if splits[0].encoder else None)
    screening.check_keys(specs[0], corpora, evaluated)
    overlap = evaluated.overlap if evaluated else None

    names = _names(corpora)
    sources = {names[corpus.name, corpus.digest]: _Source(splits[0], corpus, overlap) for corpus in corpora}
    lengths = np.diff([*(phase.start for phase in reached), steps]).tolist()
    rows = [plan.rows * length for plan, length in zip(plans, lengths, strict=True)]
    epochs = _epochs(splits, rows, sources, names)
    result: dict[str, Any] = {"sources": {}, "contaminated": {}, "evaluation_sets": {}}
    for name, source in sources.items():
        earlier = [sources[other] for other in result["sources"]]
        result["sources"][name] = _described(source, epochs.get(name, 0.0), earlier)
    if overlap:
        result["evaluation_sets"] = _contamination(overlap, sources)
        result["contaminated"] = {name: own["contaminated"] for name, own in result["evaluation_sets"].items()}

    _show(result)
    if path:
        try:
            storage.write(storage.locate(path), json.dumps(result, indent=1).encode())
        except OSError as error:
            raise Refusal(f"audit_output_file={path} cannot be written: {storage.reason(error)}.") from None
        console.say(f"Wrote {path}")
    return result


def _devices(config: Config) -> int:
    """Returns the number of devices that the run would have, which decides how much it reads."""
    if config.recovery.planned_devices:
        return config.recovery.planned_devices
    if config.planning.compile_topology:
        topology = Topology.from_keys(config.planning)
        return topology.devices_per_slice * topology.slices
    return len(runtime.start(config.runtime))


def _names(corpora: Sequence[Corpus]) -> dict[tuple[str, str], str]:
    """A later phase may give a source's name to other files, which are then reported apart."""
    names: dict[tuple[str, str], str] = {}
    for corpus in corpora:
        name = corpus.name or _LONE_SOURCE
        namesakes = sum(own == corpus.name for own, _ in names)
        names[corpus.name, corpus.digest] = f"{name} ({namesakes + 1})" if namesakes or name in names.values() else name
    return names


def _epochs(
    splits: Sequence[Split], rows: Sequence[int], sources: Mapping[str, _Source], names: Mapping[tuple[str, str], str]
) -> dict[str, float]:
    """Returns how often the run would read what is kept of each source. `rows` has each phase's, in all."""
    by_phase = []
    for split, own_rows in zip(splits, rows, strict=True):
        sizes = []
        for corpus in split.corpora:
            name = names[corpus.name, corpus.digest]
            if len(sources[name].kept_sizes):
                sizes.append(split.size_of(corpus, sources[name].kept_sizes)._replace(name=name))
        if sizes:
            by_phase.append((sizes, own_rows))
    return {name: use.epochs for name, use in forecast.uses(by_phase, splits[0].spec.keys.num_epoch).items()}


def _described(source: _Source, epochs: float, earlier: Sequence[_Source]) -> dict[str, Any]:
    scan = source.scan
    findings = source.findings
    tokens = int(source.sizes.sum())
    elsewhere = np.zeros(len(scan.hashes), bool)
    for other in earlier:
        elsewhere |= np.isin(np.array(scan.hashes), np.array(other.scan.hashes))
    examples: dict[str, list[dict[str, Any]]] = {}
    for kind, originals in (("exact_duplicates", findings.exact), ("near_duplicates", findings.near)):
        records = np.flatnonzero(originals != NO_COPY)[:_EXAMPLES].tolist()
        examples[kind] = [scan.example(record) | {"of": scan.example(originals[record])} for record in records]
    examples["repetitive"] = list(map(scan.example, np.flatnonzero(findings.is_repetitive)[:_EXAMPLES].tolist()))
    return {
        "documents": len(source.sizes),
        "tokens": tokens,
        "epochs": epochs,
        "exact_duplicates": int(np.count_nonzero(findings.exact != NO_COPY)),
        "near_duplicates": int(np.count_nonzero(findings.near != NO_COPY)),
        "repetitive": int(findings.is_repetitive.sum()),
        "in_earlier_sources": int(elsewhere.sum()),
        "with_evaluation_text": int(findings.holds_evaluation.sum()),
        "left_out": int(source.is_left_out.sum()),
        "bytes_per_token": sum(scan.text_bytes) / tokens if source.has_bytes else None,
        "lengths": {name: round(np.percentile(source.sizes, share)) for name, share in _PERCENTILES.items()},
        "examples": examples,
    }


def _contamination(overlap: Overlap, sources: Mapping[str, _Source]) -> dict[str, dict[str, Any]]:
    holders = {
        number: (name, record)
        for name, source in reversed(list(sources.items()))
        for number, record in source.scan.first_holders.items()
    }
    sets = {}
    for name, numbers in overlap.members.items():
        found = [number for number in numbers if number in holders]
        examples = []
        for number in found[:_EXAMPLES]:
            text, file, record = overlap.texts[number]
            source, holder = holders[number]
            in_training = {"source": source} | sources[source].scan.example(holder)
            examples.append({"file": file, "record": record, "text": text[:160], "in": in_training})
        sets[name] = {"documents": len(numbers), "contaminated": len(found), "examples": examples}
    return sets


def _show(result: Mapping[str, Any]) -> None:
    for name, own in result["sources"].items():
        per_token = f", {own['bytes_per_token']:.2f} bytes a token" if own["bytes_per_token"] else ""
        console.say(f"source {name}: {own['documents']:,} documents, {own['tokens']:,} tokens{per_token}")
        console.say(f"  tokens a document: {', '.join(f'{label} {size:,}' for label, size in own['lengths'].items())}")
        left_out = f", without the {own['left_out']:,} records that the keys leave out" if own["left_out"] else ""
        console.say(f"  this run would take {own['epochs']:.3g} epochs{left_out}")
        elsewhere = f", {own['in_earlier_sources']:,} also in an earlier source" if own["in_earlier_sources"] else ""
        console.say(
            f"  {own['exact_duplicates']:,} exact duplicates, {own['near_duplicates']:,} near duplicates, "
            f"{own['repetitive']:,} repetitive{elsewhere}"
        )
        for kind, label in _KINDS.items():
            for example in own["examples"][kind]:
                original = f", of {_place(example['of'])}" if "of" in example else ""
                console.say(f"    {label}: {_place(example)}{original}: {example['text'][:60]!r}")
    for name, own in result["evaluation_sets"].items():
        console.say(f"set {name}: {own['contaminated']:,} of {own['documents']:,} documents are in the training data")
        for example in own["examples"]:
            console.say(f"    {_place(example)}, in {_place(example['in'])}: {example['text'][:60]!r}")
    if not result["evaluation_sets"]:
        console.say("No evaluation data is named, so no overlap was sought.")


def _place(example: Mapping[str, Any]) -> str:
    return f"{example['file']}, record {example['record']}"
