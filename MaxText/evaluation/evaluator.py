"""Turns the keys into evaluations: sets, tasks and samples. Training and `maxloom eval` share them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from MaxText import console
from MaxText.data.build.corpora import read_set, set_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.corpus import Corpus
from MaxText.errors import Refusal
from MaxText.evaluation.generation import Prompt, Writer
from MaxText.evaluation.progress import EvalProgress
from MaxText.evaluation.scoring import BatchSize, Scorer
from MaxText.evaluation.sets import DocumentSet
from MaxText.evaluation.tasks import Tasks
from MaxText.inference.cache import CacheFormat
from MaxText.inference.chat import Chat
from MaxText.inference.sampling import Sampler
from MaxText.inference.text import StopTokens, encode_prompt
from MaxText.kernels.compiler import compile_program
from MaxText.model.build import build_model
from MaxText.model.lora import Adapters
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.telemetry.results import Results, Sample
from MaxText.tokenizer.chat.conversation import Conversation
from MaxText.tokenizer.prepared import PreparedTokenizer
from MaxText.training import sharing
from MaxText.training.job import Job, Tuning

_SAMPLE_TOKENS = 64
_MOST_SLOTS = 64  # Of the cache. It is not split over the devices that share a batch.


@dataclasses.dataclass(frozen=True)
class EvalData:
    """What is evaluated. It is read once, before any training, so that a fault in it is found at once."""

    sets: Sequence[DocumentSet] = ()
    tasks: Tasks | None = None
    prompts: Sequence[Prompt] = ()
    tokenizer: PreparedTokenizer | None = None
    stop_tokens: StopTokens = StopTokens()

    @classmethod
    def read(
        cls,
        config: Config,
        tokenizer: PreparedTokenizer | None,
        training: Sequence[Corpus],
        rows: int,
        stop_ids: Sequence[int] = (),
    ) -> "EvalData":
        """`training` has the corpora whose holdouts are sets too. `rows` is the size of a batch of evaluation.

        A completion ends at EOS, and at any of `stop_ids`.
        """
        keys = config.evaluation
        spec = DataSpec.of(config)
        corpora = set_corpora(spec, training)
        if keys.eval_tasks or keys.eval_prompts or any(corpus.is_text for corpus in corpora.values()):
            tokenizer = tokenizer or spec.tokenizer_choice.found
        sets = []
        for name, corpus in corpora.items():
            documents = read_set(spec, corpus, tokenizer, spec.eval_target_limit(rows))
            targets = sum(sampled.targets for sampled in documents)
            remark = "" if tokenizer else "; without a tokenizer, there are no bits per byte"
            console.say(f"eval set {name}: {len(documents):,} documents, {targets:,} targets{remark}")
            sets.append(DocumentSet(name, documents, tokenizer))
        if tokenizer is None:
            return cls(sets)
        stop_ids = [*stop_ids, *([] if tokenizer.eos_id is None else [tokenizer.eos_id])]
        is_chat = config.chat.use_chat_template and bool(keys.eval_tasks or keys.eval_prompts)
        chat = Chat.for_tokenizer(tokenizer, stop_ids) if is_chat else None
        system = config.decode.system_prompt
        if system and not is_chat and (keys.eval_tasks or keys.eval_prompts):
            raise Refusal("system_prompt is for a conversation. Add use_chat_template=true, or leave it out.")
        tasks = Tasks(keys, tokenizer, config.tokenizer.add_bos, chat, system) if keys.eval_tasks else None
        prompts = [_prompt(config, tokenizer, chat, text) for text in keys.eval_prompts]
        return cls(sets, tasks, prompts, tokenizer, chat.stop_tokens if chat else StopTokens.of(tokenizer, stop_ids))


@dataclasses.dataclass
class Evaluator:
    """Evaluates any weights of one model, on its mesh. Its programs are compiled on first use, and kept."""

    config: Config
    devices: Sequence[Any]
    eval_data: EvalData
    size: BatchSize
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    adapters: Adapters | None = None  # That the weights have.

    @classmethod
    def beside(cls, job: Job, eval_data: EvalData) -> "Evaluator":
        """Returns the evaluator of a run in training. Its batches have one shape: that of the job's evaluation."""
        length = job.config.batch.max_target_length
        size = BatchSize(length, length, job.plan.evaluation + job.plan.evaluation_padding)
        return cls(job.config_with_mesh, job.devices, eval_data, size, job.tuning, job.model.adapters)

    def sets(self, params: Tree, progress: EvalProgress) -> Results:
        metrics: dict[str, float] = {}
        for documents in self.eval_data.sets:
            metrics |= documents.metrics(self.scorer, params, progress)
        return Results(metrics)

    def tasks(self, params: Tree, progress: EvalProgress) -> Results:
        if self.eval_data.tasks is None:
            return Results()
        metrics = self.eval_data.tasks.metrics(
            self.size.context,
            score=lambda queries: self.scorer(params, queries, progress, "tasks"),
            write=lambda prompts: self._writer(params, prompts, progress, "tasks"),
        )
        return Results(metrics)

    def samples(self, params: Tree, progress: EvalProgress) -> Results:
        if not self.eval_data.prompts:
            return Results()
        completions = self._writer(params, self.eval_data.prompts, progress, "samples")
        return Results(samples=tuple(map(Sample, self.config.evaluation.eval_prompts, completions)))

    @functools.cached_property
    def scorer(self) -> Scorer:
        return sharing.shared(self.config, ("scorer", self.size, self.tuning, self.adapters), self._new_scorer)

    def _new_scorer(self) -> Scorer:
        # A loop over the layers compiles sooner, and without a backward pass it costs nothing.
        model = build_model(self.config.replace(**self.tuning.keys | {"scan_layers": True}), self.devices)
        model = model.with_adapters(self.adapters)
        device = model.execution.layout.device
        return Scorer(model, self.size, lambda trace: compile_program(trace, device, self.tuning.compiler_options))

    @functools.cached_property
    def _writer(self) -> Writer:
        assert self.eval_data.tokenizer is not None  # Tasks and prompts need one.
        model = build_model(self.config, self.devices, packed=False).with_adapters(self.adapters)
        execution = model.execution
        order_was_given = "ar_cache_axis_order" in self.config.given
        cache_format = CacheFormat.from_keys(self.config.decode, execution.layout, execution.dtype, order_was_given)
        slots = min(self.size.shape(self.size.shortest)[0], _MOST_SLOTS)
        return Writer(model, self.eval_data.tokenizer, self.eval_data.stop_tokens, cache_format, slots)


def _prompt(config: Config, tokenizer: PreparedTokenizer, chat: Chat | None, text: str) -> Prompt:
    if chat:
        system = [{"role": "system", "content": config.decode.system_prompt}] if config.decode.system_prompt else []
        try:
            tokens = chat.prompt(Conversation([*system, {"role": "user", "content": text}]))
        except Refusal as refusal:
            raise Refusal(f"{text!r:.60} of eval_prompts{refusal}") from None
    else:
        tokens = encode_prompt(tokenizer, text, config.tokenizer.add_bos)
    length = config.batch.max_target_length
    wanted = config.decode.max_new_tokens
    new_tokens = min(_SAMPLE_TOKENS, length + 1 - len(tokens)) if wanted == -1 else wanted
    if len(tokens) + max(new_tokens, 1) > length + 1:
        raise Refusal(
            f"eval_prompts has {text!r:.60} of {len(tokens)} tokens, which leaves too few new ones in "
            f"max_target_length={length}. Shorten it, or lower max_new_tokens."
        )
    sampler = Sampler.from_keys(config.decode, tokenizer.vocab_size)
    return Prompt(tokens, new_tokens, sampler, [*config.decode.decode_stop_strings, *(chat.stops if chat else ())])
