"""`Recipe`: the whole job, as short `build_*` methods that research code overrides."""

import contextlib
import copy
import dataclasses
import functools
import math

import composer
import torch
from composer.loggers import LoggerDestination
from composer.utils import ParallelismConfig
from transformers import PreTrainedTokenizerBase

from llmft.batches.prefixes import share_saved
from llmft.checkpoint.training_state import load_weights
from llmft.config import Config, LoaderConfig
from llmft.config.schema import SUPERVISED
from llmft.config.units import Duration, parse_size
from llmft.data.sets import Data, build_datasets, masking_of
from llmft.data.steps.dealing import BaseSteps, StepLoader
from llmft.data.tokenize.loading import load_tokenizer
from llmft.hardware.device_memory import host_memory_a_rank, prepare_allocator, tensor_limit
from llmft.hardware.precision import Hardware
from llmft.inference.generator import Generator
from llmft.memory.advice import is_short_of_memory, require_room, tokens_for_checks
from llmft.memory.footprint import Footprint
from llmft.model.checks.choose import choose_fast_paths
from llmft.model.checks.layer_kinds import cover
from llmft.model.checks.probe import Probe
from llmft.model.forward.fast_paths import FastPaths
from llmft.model.forward.layer_kernels import Layers
from llmft.objectives.language_model import OWN_CLASSES, LanguageModel
from llmft.objectives.on_policy import OnPolicy
from llmft.optim.groups import describe_groups, require_groups, weight_groups
from llmft.optim.optimizers import build_optimizer, check_optimizer, require_a_rate
from llmft.optim.schedules import build_schedule, require_warmup_to_end
from llmft.optim.streamed import step_on_device
from llmft.other_models.frozen import placement
from llmft.parallel import ranks
from llmft.parallel.dims import ParallelDims
from llmft.run.carried_over import earlier_identity, pin_commits, pin_template_date
from llmft.run.first_adapter import find_first_adapter, take_adapter_as_model
from llmft.run.folder import RunFolder
from llmft.run.inputs import identify_run
from llmft.run.start import Start, find_start, require_same_examples
from llmft.runtime import compat, say, signals
from llmft.scoring.scorers import ScorerError
from llmft.sharding.apply import apply_fsdp_plan
from llmft.sharding.journal import Journal
from llmft.sharding.plan import FSDPPlan, build_fsdp_plan
from llmft.sharding.prefetch import prefetch_in_running_order
from llmft.training import extensions
from llmft.training.algorithms.companion_pass import CompanionPass
from llmft.training.algorithms.learning_rate import LearningRate
from llmft.training.algorithms.loss_scaling import LossScaling
from llmft.training.algorithms.step_seed import StepSeed
from llmft.training.blueprint import Blueprint
from llmft.training.budgeting import build_microbatching, first_footprint
from llmft.training.callbacks.metrics import MetricsRecorder
from llmft.training.callbacks.progress import Progress
from llmft.training.callbacks.samples import Samples
from llmft.training.comparing import OtherModels
from llmft.training.data_spec import build_data_spec
from llmft.training.evaluators import build_evaluators, labels_of
from llmft.training.freezing import freeze
from llmft.training.loggers.relay import Relay, saved_run_ids
from llmft.training.loggers.tracker import Place
from llmft.training.order import in_order
from llmft.training.outputs import Outputs, result_of
from llmft.training.pushing import Push
from llmft.training.rollouts import Rollouts
from llmft.training.starting_model import starting_model
from llmft.training.tasks import Task
from llmft.training.trainer import Trainer, look_up_the_cpu
from llmft.training.when_to_compile import layers_to_try, repays_compiling

_EXAMPLES_LOOKED_AT = 32


class Recipe:
    """Every rank makes one and calls `run`."""

    def __init__(self, config: Config):
        self.config = config = copy.copy(config)
        for notice in config.notices:
            say(notice)
        self.folder = RunFolder(config.save_folder)
        self.device = ranks.start_rank(config.dist_timeout)
        with ranks.together():
            self._check_components()
            take_adapter_as_model(config)
        self.hardware = Hardware.resolve(config, ranks.torch_device(self.device))
        self._earlier = earlier_identity(self.folder, config)
        self._commits = pin_commits(config, self._earlier)
        find_first_adapter(config)
        with ranks.together():
            prepare_allocator(self.hardware.device, config.max_device_memory)
            self.blueprint = Blueprint(config)
        self.architecture, self.kind = self.blueprint.architecture, self.blueprint.kind
        self._until_the_end = contextlib.ExitStack()

    def run(self) -> None:
        with contextlib.closing(self.folder), self._until_the_end:
            start, push = self.start, Push(self.config, self.folder)
            if start.is_finished:
                key = "early_stopping.patience" if start.stopped_early else "max_duration"
                result = result_of(self.config, self.folder)
                say(f"This run has finished already: see {result}. Raise {key} to train on.")
                return push.run()
            trainer = self.build_trainer()
            checkpoints = self._outputs.checkpoints
            with signals.stop_between_steps(), self._relay.reporting_the_end(), checkpoints.finishing_its_save():
                try:
                    self._train(trainer)
                except ScorerError:
                    checkpoints.save_before_failing(trainer.state)
                    raise
                self.train_steps.report()
                trainer.close()
                answers = self.tokenizer is not None and not self.kind.scores
                self._outputs.finish(trainer.state.timestamp.batch.value, self.total_steps, answers)
            push.run()

    @functools.cached_property
    def start(self) -> Start:
        """Where the run starts from. All that can be wrong without the weights fails here, before they load."""
        with ranks.together():
            tokenizer = self.tokenizer
        day = pin_template_date(tokenizer, self._earlier)
        with ranks.together():
            datasets = {key: steps.dataset for key, steps in self.steps.items()} | self.tasks
        others, writes = self.blueprint.other_models, self.blueprint.objective.writes
        identity = identify_run(self.config, tokenizer, datasets, self.architecture, day, self._commits, others, writes)
        start = find_start(self.folder, self.config, identity, self.total_steps)
        # A run that is under way keeps the rate and the schedule that it began with.
        if start.state is None and not start.is_finished:
            require_a_rate(self.config.optimizer)
            require_warmup_to_end(self.config.scheduler, self.total_steps, self.train_steps.count)
        if start.owes_evaluation(self.total_steps, labels := self.config.evaluations().values()):
            start.forget_last_evaluation(labels)
        return start

    @functools.cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.build_tokenizer()

    @functools.cached_property
    def steps(self) -> dict[str, BaseSteps]:
        """Those of `train_loader`, and then of each set to evaluate on."""
        return self.blueprint.steps_of(build_datasets(self.config, self.build_dataset))

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        return self.blueprint.read_tasks(self.tokenizer)

    @property
    def train_steps(self) -> BaseSteps:
        return self.steps["train_loader"]

    @functools.cached_property
    def total_steps(self) -> int:
        duration = Duration.parse(self.config.max_duration)
        assert duration is not None
        return self.train_steps.count(duration)

    def build_trainer(self) -> composer.Trainer:
        start = self.start
        with ranks.together():
            algorithms, callbacks, schedule = self.build_algorithms(), self.build_callbacks(), self.build_schedule()
            loggers = self.build_loggers()
        extensions.announce_unheard(callbacks, loggers)
        self._relay = Relay(loggers, self.config, self.folder, start.metrics)
        for steps in self.steps.values():
            self._until_the_end.enter_context(contextlib.closing(steps.dataset)).open()
        require_same_examples(start, self.config, self.train_steps)
        with ranks.together():
            inputs = self.config, self.kind, self.blueprint.keys, self.tokenizer, self.steps, self.folder
            samples = Samples(*inputs) if self.config.samples else None
        look_up_the_cpu()
        model, plan, journal, setup = self._set_up_model(samples)
        require_groups(optimizer := self.build_optimizer(model), self.config.optimizer)
        if plan.offload != "none":
            step_on_device(optimizer, self.hardware.device, required=plan.offload == "nvme")
        self.microbatching = build_microbatching(
            self.config, model, self._footprint, optimizer, journal, self.steps.values()
        )
        algorithms += [StepSeed(self.config.seed), LearningRate(schedule), self.microbatching]
        if self.train_steps.companions is not None:
            algorithms.append(
                CompanionPass(plan.dims, functools.partial(self._others.budgeted_pass, self.microbatching))
            )
        scaling = LossScaling() if plan.compute_dtype == torch.float16 else None
        progress = self._progress()
        listeners = [self.folder.add_record, progress.show, self._relay.add_record, self._outputs.hear]
        recorder = MetricsRecorder(listeners, labels_of(self.config))
        trainer = Trainer(
            plan.dims,
            model=model,
            optimizers=optimizer,
            algorithms=in_order([*algorithms, scaling]),
            callbacks=in_order([progress, *callbacks, *self._outputs.callbacks]),
            loggers=in_order([recorder, self._relay]),
            train_dataloader=self._data_spec("train_loader", model, start.step),
            eval_dataloader=self._evaluators(model, recorder) or None,
            max_duration=f"{self.total_steps}ba",
            # The algorithm sets this and the evaluator's.
            device_train_microbatch_size=1,
            accumulate_train_batch_on_tokens=True,
            spin_dataloaders=False,
            device=self.device,
            # The model does its own autocast, which Composer refuses on a CPU.
            precision="fp32",
            # Empty, but not None: Composer then leaves the sharded model where it is.
            parallelism_config=ParallelismConfig(),
            run_name=self.config.run_name,
            seed=self.config.seed,
            progress_bar=False,
        )
        # Only now, when nothing is left to refuse.
        self._outputs.start({"total_steps": self.total_steps, **setup})
        self._others.before_training(trainer, model, plan.dims, self.microbatching)
        return trainer

    def build_tokenizer(self) -> PreTrainedTokenizerBase | None:
        return load_tokenizer(self.config, self._earlier.get("tokenizer"), self.kind)

    def build_dataset(self, loader: LoaderConfig, key: str) -> Data:
        """`key` is `train_loader`, `eval_loader` or, for one of several sets, `eval_loader[LABEL]`.

        Every rank must return the same examples."""
        return self.blueprint.read_dataset(loader, key, self.tokenizer)

    def build_model(self) -> LanguageModel:
        """Not yet sharded, and with real weights on rank 0 alone."""
        return self._build_model(maps_matrices=False)

    def build_fsdp_plan(self, model: LanguageModel) -> FSDPPlan:
        return build_fsdp_plan(model.model, self.config.fsdp_config, **placement(self.hardware))

    def build_fast_paths(self, model: LanguageModel, plan: FSDPPlan) -> FastPaths:
        usual_lengths = self.train_steps.usual_lengths(plan.dims.data_ranks)
        max_tokens, hardware = tokens_for_checks(self.config, self._footprint), self.hardware
        self._until_the_end.enter_context(compat.compiler_settings(min(max_tokens, sum(usual_lengths))))
        plain = FastPaths(plan.compute_dtype, hardware.precision == "amp_fp8", row_multiple=hardware.row_multiple)
        blocks = plan.blocks_of(model.model)

        def repays(layers: Layers) -> bool:
            footprint = dataclasses.replace(self._footprint, is_on_kernels=cover(layers, blocks))
            limit = min(ranks.gather(tensor_limit(hardware.device)))
            return repays_compiling(self.config, footprint, self.total_steps, sum(usual_lengths), limit)

        return choose_fast_paths(
            Probe(model, hardware.device, plain),
            blocks,
            context=plan.dims.context_group(),
            longest=self._footprint.longest,
            usual_lengths=usual_lengths,
            max_tokens=max_tokens,
            packing=self._others.packing,
            share_prefix=self.config.share_prefix if self._has_prefixes_to_share() else None,
            fused_loss=self.config.fused_loss,
            compile=self.config.compile,
            repays_compiling=repays,
            layers=layers_to_try(self.config, model, self._footprint),
            may_need_tiles=is_short_of_memory(self.config, self._footprint),
        )

    def build_generator(self, model: LanguageModel) -> Generator:
        """For sample answers, tasks and objectives. The model is already sharded."""
        summaries = [
            *(steps.dataset.summary for steps in self.steps.values()),
            *(t.summary for t in self.tasks.values()),
        ]
        # On a GPU the allocator knows the limit.
        limit = parse_size(self.config.max_device_memory or "") if self.hardware.device.type == "cpu" else None
        spare = math.inf if limit is None else limit - self._footprint.resident
        return Generator(model, self.hardware.device, set().union(*(each.stop_token_ids for each in summaries)), spare)

    def build_optimizer(self, model: LanguageModel) -> torch.optim.Optimizer:
        """The model is already sharded."""
        groups = weight_groups(model.model, self.config.optimizer, model.parameters())
        return build_optimizer(self.config.optimizer, groups)

    def build_schedule(self) -> composer.optim.ComposerScheduler:
        return build_schedule(self.config.scheduler, self.total_steps, self.train_steps.count)

    def build_algorithms(self) -> list[composer.Algorithm]:
        return extensions.build_algorithms(self.config)

    def build_callbacks(self) -> list[composer.Callback]:
        """The config's own. Metrics, progress, checkpoints and export come on top."""
        return extensions.build_callbacks(self.config)

    def build_loggers(self) -> list[LoggerDestination]:
        """They hear the records of `metrics.jsonl`, and what the algorithms and callbacks log."""
        run_ids = saved_run_ids(self.folder) if self.config.loggers else {}
        return extensions.build_loggers(Place(self.config, self.folder.path, self.start.step, run_ids))

    def _set_up_model(self, samples: Samples | None) -> tuple[LanguageModel, FSDPPlan, Journal, dict[str, str]]:
        """Loaded, sharded and on its fast paths, with the words for that."""
        start, others, first_weights = self.start, self._others, self._others.start_for_the_model.weights
        others.before_the_model()
        host_memory = min(ranks.gather(host_memory_a_rank()))
        model = self._build_model(maps_matrices=True) if self._maps_matrices else self.build_model()
        if self.config.objective.name != SUPERVISED:
            model.train_for(self.blueprint.objective)
        freeze(model.model, self.config.optimizer, self.hardware.compute_dtype, first_weights)
        self._outputs = Outputs(self.config, self.folder, start, self.architecture, model, self.steps, samples)
        plan = self.build_fsdp_plan(model).with_context(self.config.parallelism.context)
        setup = {
            "model": f"{model.describe()}, {plan.describe()}",
            "hardware": self.hardware.describe(ranks.world_size()),
        }
        say(f"Model: {setup['model']}\nHardware: {setup['hardware']}")
        if groups := describe_groups(model.model, self.config.optimizer):
            say(f"Parameters: {groups}")
        if self.hardware.precision == "amp_fp8":
            from llmft.model.float8 import train_in_float8

            train_in_float8(plan.blocks_of(model.model), self.hardware.device)
        self._footprint = dataclasses.replace(self._expected_footprint(model, plan), host_memory=host_memory)
        require_room(self.config, self._footprint)
        is_overwritten = first_weights is not None and self.config.model.peft_config is None
        apply_fsdp_plan(model, plan, self.hardware.device, journal := Journal(), self._widens, is_overwritten)
        if first_weights is not None:
            load_weights(first_weights, model)
        others.load_teacher(journal)
        self.fast_paths = self.build_fast_paths(model, plan)
        model.use(self.fast_paths, plan.blocks_of(model.model))
        say(f"Fast paths: {self.fast_paths.description}")
        others.add_teacher(model, self.train_steps.usual_lengths(plan.dims.data_ranks))
        if plan.dims.shards > 1 and plan.offload == "none":
            prefetch_in_running_order(model, plan.blocks_of(model.model))
        if samples or self.tasks or model.objective.writes:
            self.generator = self.build_generator(model)
            say(f"Generation: {self.generator.description}")
        if samples:
            samples.generator = self.generator
        return model, plan, journal, setup | {"fast_paths": self.fast_paths.description}

    def _progress(self) -> Progress:
        return Progress(self.total_steps)

    def _train(self, trainer: composer.Trainer) -> None:
        step, evaluations = self.start.step, self.config.evaluations().values()
        self._outputs.export_before_evaluating(trainer)
        owes_evaluation = self.start.owes_evaluation(self.total_steps, evaluations) if step else self.config.eval_first
        if owes_evaluation and evaluations:
            trainer.eval()
        if step < self.total_steps and not self._outputs.is_out_of_patience:
            trainer.fit()
        else:
            self._outputs.end_without_training(trainer)

    def _build_model(self, maps_matrices: bool) -> LanguageModel:
        inputs = (
            self.blueprint,
            self.hardware,
            self.tokenizer,
            self.train_steps.dataset,
            self._others.start_for_the_model,
        )
        model = starting_model(*inputs, maps_matrices)
        return self.blueprint.model_class(model, self.tokenizer)

    @functools.cached_property
    def _others(self) -> OtherModels:
        inputs = self.blueprint, self.hardware, self.tokenizer, self.folder, self.start, self.steps
        return OtherModels(*inputs, self.total_steps)

    def _has_prefixes_to_share(self) -> bool:
        """Below a twentieth of the tokens, gathering the keys costs what it saves."""
        saved = 0 if self.blueprint.teacher else share_saved(self.train_steps.first(_EXAMPLES_LOOKED_AT))
        has_groups = getattr(self.blueprint.objective, "samples", 1) > 1
        return self.config.share_prefix is True or saved >= 0.05 or has_groups

    @property
    def _maps_matrices(self) -> bool:
        """A subclass may work on the weights before they are sharded, and expects fp32."""
        is_ours = type(self).build_model is Recipe.build_model and self.blueprint.model_class in OWN_CLASSES.values()
        return is_ours and self.config.model.peft_config is None

    @property
    def _widens(self) -> bool:
        """Whether matrices are still in their files' type when they are sharded."""
        return self._maps_matrices

    def _check_components(self) -> None:
        extensions.check_extensions(self.config)
        ParallelDims(shards=ranks.world_size(), context=self.config.parallelism.context)
        # A subclass's own optimizer or schedule may take other arguments from the config.
        if type(self).build_optimizer is Recipe.build_optimizer:
            check_optimizer(self.config.optimizer)
        if type(self).build_schedule is Recipe.build_schedule:
            build_schedule(self.config.scheduler, total_steps=0, count_steps=lambda duration: 0)

    def _expected_footprint(self, model: LanguageModel, plan: FSDPPlan) -> Footprint:
        is_ours = type(self).build_optimizer is Recipe.build_optimizer
        optimizer, teacher = (
            check_optimizer(self.config.optimizer) if is_ours else None,
            self._others.teachers_footprint(),
        )
        return first_footprint(self.config, model, plan, self.hardware.device, optimizer, self.steps.values(), teacher)

    def _data_spec(self, key: str, model: LanguageModel, next_step: int = 0) -> composer.DataSpec:
        masking = masking_of(self.config, key, self.tokenizer, self.kind)
        size = self.config.device_train_microbatch_size
        dims, objective, trains, answered = self._footprint.plan.dims, model.objective, key == "train_loader", None
        if isinstance(objective, OnPolicy) and objective.writes and (trains or objective.writes_in_evaluation):
            inputs = self.generator, dims, self.config.seed, self.blueprint.room_after, self._others.with_first_logprobs
            answered = functools.partial(Rollouts(objective, *inputs).of, trains)
        loader = StepLoader(self.steps[key], dims, next_step, masking, self._others.with_reference, answered)
        return build_data_spec(loader, model, None if size == "auto" else size)

    def _evaluators(self, model: LanguageModel, recorder: MetricsRecorder) -> list[composer.Evaluator]:
        def answer(task: Task, step: int) -> None:
            recorder.publish(task.evaluate(self.generator, self.folder, step))

        tasks = {key: functools.partial(answer, task) for key, task in self.tasks.items()}
        clock = self.start.clock(self.train_steps)
        return build_evaluators(self.config, clock, tasks, lambda key: self._data_spec(key, model))
