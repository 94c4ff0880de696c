"""How much memory each trial needs, and how much a hunt may use."""

import gc
from collections.abc import Collection

import torch

from trt_minimize.errors import Inconclusive
from trt_minimize.executor.memory import GIB, UNLIMITED, Memory
from trt_minimize.executor.pool import Pool, free_memory
from trt_minimize.settings import Settings
from trt_minimize.trial.context import Context

_PROCESS = Memory(0.5 * GIB, 0.6 * GIB)  # torch, the backend and a CUDA context
_VALUE_COPIES = 8  # of a cut's inputs: they and as many outputs, in both dtypes, on both sides
_GROWTH = 1.4  # without a cap, a hunt may use this many times what the user's own build does
_LEAST = Memory(12 * GIB, 12 * GIB)  # or this much, so that small models keep every worker busy
_LARGE = GIB // 4


def need(context: Context, names: Collection[str] | None) -> Memory:
    """Of a build of these nodes, or with None of the whole model."""
    program, settings = context.searched, context.settings
    if program is None:
        return _need(context.case.weight_bytes, 0, settings)
    inside = program.nodes.keys() if names is None else set(names)
    read = {operand for name in inside for operand in program.nodes[name].operands} - inside
    weights, values = program.nbytes(read & program.constants), _VALUE_COPIES * program.nbytes(read - program.constants)
    return _need(weights, values, settings)


def _need(weights: int, values: int, settings: Settings) -> Memory:
    if torch.device(settings.device or "cpu").type != "cuda":
        return Memory(weights + values)
    return Memory(*settings.compiler.weight_copies) * weights + Memory(0, values)


def check_weights(pool: Pool, size: int, settings: Settings) -> Memory:
    """What a build needs for so many bytes of weights. Raises `Inconclusive` if the user's cap is too small."""
    _check(pool, (need := _need(size, 0, settings)) + _process(torch.device(settings.device or "cpu")))
    return need


def fits_beside_recording(pool: Pool, need: Memory, device: torch.device) -> bool:
    return pool.cap == UNLIMITED and (need * 2).fits(_free(device))


def fits_at_once(pool: Pool, context: Context, count: int) -> bool:
    """Whether so many builds of the whole model fit beside this process. Each may use what the reference did."""
    device = context.case.device
    activations = Memory(0, torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0)
    return fits_beside_recording(pool, (need(context, None) + activations) * count, device)


def _free(device: torch.device) -> Memory:
    return Memory(free_memory(), torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0)


def _check(pool: Pool, least: Memory) -> None:
    if not least.fits(pool.cap):
        raise Inconclusive(f"One build of this model needs about {least}, and --max-memory allows {pool.cap}.")


def limit_workers(pool: Pool, device: torch.device) -> None:
    """Before the model's size is known, idle workers may take a quarter of the user's cap."""
    pool.fit(_how_many(_process(device), pool.cap * 0.25, pool.size))


def allot(pool: Pool, whole: Memory, device: torch.device) -> None:
    """Tell the pool what it may use. Raises `Inconclusive` if the user's cap is less than their own build needs."""
    process = _process(device)
    _check(pool, least := whole + process)
    release(whole)
    torch.cuda.empty_cache()  # the activations of a small model can be large too
    wanted = Memory(max(least.host * _GROWTH, _LEAST.host), max(least.gpu * _GROWTH, _LEAST.gpu))
    budget = pool.cap.or_else(wanted).at_most(_free(device) + process)
    # Beside the user's build, half of what is spare goes to the other processes, and half to their trials.
    spare = budget + least * -1
    workers = max(1, _how_many(process, spare * 0.5, pool.size))
    pool.fit(workers, budget + process * -(workers + 1))


def release(used: Memory) -> None:
    """After a large build, give its memory back to the other processes."""
    if max(used.host, used.gpu) > _LARGE:
        gc.collect()
        torch.cuda.empty_cache()


def _process(device: torch.device) -> Memory:
    return _PROCESS if device.type == "cuda" else Memory(_PROCESS.host)


def _how_many(each: Memory, room: Memory, most: int) -> int:
    return sum((each * count).fits(Memory(max(room.host, 0), max(room.gpu, 0))) for count in range(1, most + 1))
