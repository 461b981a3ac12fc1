"""A checkpoint read as a model, from its config and headers alone."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from repack.arrays import Array
from repack.checkpoint.checkpoint import CONFIG, Checkpoint
from repack.checkpoint.json_file import Json
from repack.checkpoint.tensor import Tensor, Values
from repack.errors import CheckpointError, UnsupportedError, UsageError
from repack.formats.format import Format, Parts
from repack.formats.methods.detect import describe_origin, find_method, foreign_weights
from repack.formats.methods.method import Method, ModuleClass, is_head
from repack.formats.reading import FORMER_SUFFIXES, Reading, read_parts
from repack.formats.spec import Encoding, Matrix
from repack.gc_pause import collecting_rarely
from repack.model.architecture import Architecture
from repack.model.evidence import measured_settings
from repack.model.identify import identify, text_config
from repack.model.module import Kind, Module, mark_misshapen_scales, sort_tensors
from repack.model.names import KV_SUFFIXES, Naming, StoredNames
from repack.model.settings import with_settings
from repack.model.side_files import PROCESSOR_CONFIGS, SideFiles
from repack.model.slots import Slot
from repack.model.stacks import Stack, find_stacks, stack_of, unstacked_names

_BUILT_AS_FLOATS = ("gate", "router", "shared_expert_gate", "eh_proj")
_DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64"}


@dataclass(repr=False)
class Model:
    """The model as its tensors show it, with a record of where its labels say otherwise."""

    checkpoint: Checkpoint
    config: Json
    """config.json, with `corrections` applied."""

    method: Method = field(default_factory=lambda: Method({}))
    architecture: Architecture | None = None
    modules: dict[str, Module] = field(default_factory=dict)
    """Every matrix that is stored or expected. For a lone config, none has parts or a spec."""

    tensors: dict[str, Values] = field(default_factory=dict)
    """Every other tensor: norms, biases, KV-cache scales, and whatever repack does not know."""

    renamed: dict[str, str] = field(default_factory=dict)
    """The right name of each misnamed tensor. `modules` and `tensors` use the right names."""

    corrections: Json = field(default_factory=dict)
    """The settings that the tensors contradict, by dotted path, with the values they show."""

    config_errors: list[str] = field(default_factory=list)
    unknown_format: str | None = None
    """A format or setting that repack does not model, as a noun phrase."""

    unknown_architecture: str | None = None
    stacks: dict[str, Stack] = field(default_factory=dict)
    """The tensors that hold all of a layer's experts. Expert E of one is the module `STACK.E`."""

    def __repr__(self) -> str:
        return f"<Model {self.label}: {len(self.modules):,} modules>"

    @property
    def label(self) -> str:
        return self.checkpoint.store.label

    @property
    def dtype(self) -> str | None:
        """The config's dtype, by its safetensors name."""
        holders = (self.config, text_config(self.config))
        stated = (holder.get(key) for holder in holders for key in ("dtype", "torch_dtype"))
        return next((_DTYPES[name] for name in map(str, stated) if name in _DTYPES), None)

    @property
    def naming(self) -> Naming:
        return self.architecture.naming if self.architecture else Naming()

    @property
    def lacks_processor(self) -> bool:
        """Whether it takes images, and its folder does not say how to prepare them."""
        has_processor = not self.checkpoint.store.files.keys().isdisjoint(PROCESSOR_CONFIGS)
        is_whole = not self.checkpoint.config_only
        return bool(self.config.get("vision_config")) and is_whole and not has_processor

    @cached_property
    def kinds(self) -> list[list[Module]]:
        """The modules, grouped by their blueprint, labels and headers."""
        kinds: dict[Kind, list[Module]] = defaultdict(list)
        for module in self.modules.values():
            kinds[module.kind].append(module)
        return list(kinds.values())

    @cached_property
    def side_files(self) -> SideFiles:
        return SideFiles(self.checkpoint.store)

    def weight(self, module: str) -> Format:
        """A lazy reader of a module's codes, scales and zero points."""
        if self.unknown_format:
            raise UnsupportedError(f"{self.label}: repack does not read {self.unknown_format}")
        if self.config_errors:
            raise CheckpointError(self.config_errors[0])
        name = module.removesuffix(".weight")
        if name not in self.modules:
            name = StoredNames(self.modules).find(name) or name
        if name in (self.naming.head, "lm_head") and name not in self.modules and self.architecture:
            name = self.naming.embedding
        if name not in self.modules or not self.modules[name].parts:
            for damage in self.checkpoint.unreadable.values():
                raise CheckpointError(damage)
        if name not in self.modules:
            raise UsageError(f"{self.label} has no module named {module!r}")
        return self.modules[name].weight()

    def dequantize(self, module: str) -> Array:
        """A module's weight as a float32 array of `[outputs, inputs]`."""
        return self.weight(module).dequantize()


@collecting_rarely()
def read_model(checkpoint: Checkpoint) -> Model:
    """Never raises for damage: it is recorded, for the rules to report."""
    model = _read_as(checkpoint, checkpoint.config)
    architecture = model.architecture
    if architecture and (measured := measured_settings(architecture, model.kinds)):
        corrected = _read_as(checkpoint, with_settings(architecture.settings, measured))
        if corrected.architecture and _misfits(corrected) < _misfits(model):
            corrected.corrections = measured
            return corrected
    return model


def _read_as(checkpoint: Checkpoint, config: Json) -> Model:
    model = Model(checkpoint, config)
    try:
        model.method = find_method(checkpoint)
    except CheckpointError as error:
        model.config_errors.append(str(error))
    model.unknown_format = foreign_weights(checkpoint) or model.method.unsupported
    if checkpoint.shards and all(name.startswith("consolidated") for name in checkpoint.shards):
        model.unknown_format = f"Mistral's own layout ({next(iter(checkpoint.shards))})"
    try:
        if CONFIG in checkpoint.store.files and CONFIG not in checkpoint.unreadable:
            stacks = (stack.name for stack in find_stacks(checkpoint.tensors))
            model.architecture = identify(config, StoredNames.of(checkpoint.tensors, stacks))
    except UnsupportedError as error:
        model.unknown_architecture = str(error)
    except CheckpointError as error:
        model.config_errors.append(str(error))

    try:
        _read_modules(model)
    except CheckpointError as error:  # a pattern ran out of time
        model.config_errors.append(f"{describe_origin(model.method.origin)}: {error}")
        model.method = Method({})
        _read_modules(model)
    return model


def _read_modules(model: Model) -> None:
    architecture, method = model.architecture, model.method
    matrices = architecture.matrices if architecture else {}
    tensors = _correctly_named(model)
    model.stacks = {stack.name: stack for stack in _stacks(tensors, architecture)}
    if model.stacks:
        stacked = {name + tail for name, s in model.stacks.items() for tail in s.tails.values()}
        tensors = {name: tensor for name, tensor in tensors.items() if name not in stacked}
    stored, model.tensors = sort_tensors(tensors, matrices, method.is_rotation_matrix)
    spellings = model.naming.spellings
    readings: dict[Hashable, Reading] = {}

    def read(name: str, slot: Slot | None, parts: Parts, stack: Stack | None = None) -> Module:
        module_class = slot.blueprint.module_class if slot else class_of(name)
        is_stacked = stack or (slot and slot.blueprint.is_stacked)
        names = _stack_spellings(model, name) if is_stacked else spellings(name)
        declared = method.settle(method.encoding_of(names, module_class), parts)
        expected = slot.blueprint.stored_shape(parts) if slot else None
        key = declared, expected, *[(k, t.dtype, t.shape) for k, t in parts.items()]
        if (reading := readings.get(key)) is None:
            reading = readings[key] = _read_parts(method, parts, declared, expected)
        return Module(name, slot, declared, parts, reading, stack)

    model.modules = {
        name: read(name, slot, stored.get(name, {}))
        for name, slot in matrices.items()
        if name in stored or slot.role != "head" or (architecture and architecture.stores_head)
    }
    model.modules |= {
        name: read(name, None, stored[name]) for name in sorted(stored.keys() - matrices)
    }
    for stack in model.stacks.values():
        for expert in range(stack.size):
            name = f"{stack.name}.{expert}"
            model.modules[name] = read(name, matrices.get(name), stack.parts(expert), stack)
    mark_misshapen_scales(model.modules.values(), method.overruled)


def _stacks(tensors: Mapping[str, Tensor], architecture: Architecture | None) -> Iterator[Stack]:
    """What looks like a stack, as the architecture has it: maybe as none, or the other way up."""
    found = find_stacks(tensors)
    shows_way_up = any(stack.name.endswith(".gate_up_proj") for stack in found)
    for stack in found:
        if architecture and stack.float_name in architecture.vectors:
            continue
        slot = architecture.matrices.get(f"{stack.name}.0") if architecture else None
        floats = stack.tensors.get("weight")
        if slot and floats and slot.blueprint.spec.kind == "Conv1D" and not shows_way_up:
            yield replace(stack, transposed=floats.shape[:0:-1] == slot.blueprint.shape)
        else:
            yield stack


def _read_parts(
    method: Method, parts: Parts, declared: Encoding, expected: Matrix | None
) -> Reading:
    """Tensors that do not fit their label may fit one that a later group overruled."""
    reading = read_parts(parts, declared, expected)
    for label in (declared, *method.overruled) if method.overruled and declared.weights else ():
        other = read_parts(parts, label, expected)
        if other.spec and other.spec.encoding == label and not other.mismatches:
            return other
    return reading


def _stack_spellings(model: Model, module: str) -> list[str]:
    """Configs name a stack's experts one by one, as a stack, or by the block that holds them."""
    stack = module.rpartition(".")[0]
    names = [*unstacked_names(module), stack, stack.rpartition(".")[0]]
    return [spelling for name in names for spelling in model.naming.spellings(name)]


def _correctly_named(model: Model) -> Mapping[str, Tensor]:
    tensors = model.checkpoint.tensors
    renamed = model.architecture.inventory.renamed if model.architecture else {}
    correct, taken = _corrector(renamed) if renamed else str, set()
    former = tuple(FORMER_SUFFIXES)
    model.renamed = {}
    for name in tensors:
        right = correct(name)
        if name.endswith(former):
            owner, dot, suffix = right.rpartition(".")
            right = owner + FORMER_SUFFIXES[dot + suffix]
        if right != name and right not in tensors and right not in taken:
            model.renamed[name] = right
            taken.add(right)
    if not model.renamed:
        return tensors
    return {model.renamed.get(name, name): tensor for name, tensor in tensors.items()}


def _corrector(renamed: Mapping[str, str]) -> Callable[[str], str]:
    """Gives a tensor the new name of itself, of its module or stack, or of its block."""
    parents = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in renamed.items()}

    def correct(name: str) -> str:
        owner, _, suffix = name.rpartition(".")
        if name in renamed:
            return renamed[name]
        if owner in renamed:
            return f"{renamed[owner]}.{suffix}"
        if (stack := stack_of(name)) in renamed:
            return renamed[stack] + name.removeprefix(stack)
        is_of_block = owner in parents and name.endswith(KV_SUFFIXES)
        return f"{parents[owner]}.{suffix}" if is_of_block else name

    return correct


def class_of(name: str) -> ModuleClass:
    """What a module is to a quantizer, going by its name alone."""
    last = name.rpartition(".")[2]
    if "embed" in last or last in ("wte", "wpe"):
        return "Embedding"
    if is_head(name) or last == "head":
        return "Head"
    return "Router" if last in _BUILT_AS_FLOATS else "Linear"


def _misfits(model: Model) -> int:
    """How many modules are absent, unexpected, or not of the shape that the config gives."""
    return sum(
        not (module.slot and module.spec and module.spec.shape == module.expected_shape)
        for module in model.modules.values()
    )
