"""Lazy tensors against NumPy, which does the same on arrays."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optimum_ckpt import DamagedCheckpointError, OptionError
from optimum_ckpt.core import boxes, computed, strided, tensors, transposed
from optimum_ckpt.core.compare import identical
from optimum_ckpt.core.computed import Computed, Reduction
from optimum_ckpt.core.content import join_bytes
from optimum_ckpt.core.dtypes import BY_NAME, INT64
from optimum_ckpt.core.files import Storage
from optimum_ckpt.core.numeric import cast
from optimum_ckpt.core.tensors import LazyTensor, concat, tile
from optimum_ckpt.execution.threads import mapped

from .support.lazy import lazy, to_torch
from .support.outputs import bits

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def counting(shape):
    return np.arange(math.prod(shape)).reshape(shape)


@st.composite
def boxes_in(draw, shape):
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple(range(start, draw(st.integers(start + 1, size))) for start, size in zip(starts, shape, strict=True))


@st.composite
def partitions(draw, box):
    axes = [axis for axis, span in enumerate(box) if len(span) > 1]
    if not axes or draw(st.integers(0, 2)) == 0:
        return [box]
    axis = draw(st.sampled_from(axes))
    cut = draw(st.integers(1, len(box[axis]) - 1))
    halves = (boxes.along(box, axis, span) for span in (box[axis][:cut], box[axis][cut:]))
    return [part for half in halves for part in draw(partitions(half))]


def assert_reads_as(tensor, expected, data):
    """In any box, into a strided destination too."""
    box = data.draw(boxes_in(expected.shape))
    assert tensor.shape == expected.shape
    assert np.array_equal(tensor.read(box), expected[boxes.index(box)])
    wide = np.full((*boxes.shape_of(box), 2), -1)
    tensor.read_into(box, wide[..., 0])
    assert np.array_equal(wide[..., 0], expected[boxes.index(box)])
    assert (wide[..., 1] == -1).all()


@given(shapes, st.data())
def test_a_flat_range_is_a_few_boxes(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    found = list(boxes.flat_boxes(shape, start, stop))
    assert len(found) <= max(1, 2 * len(shape) - 1)
    assert [n for box in found for n in counting(shape)[boxes.index(box)].flat] == list(range(start, stop))


@given(shapes, st.integers(1, 40), st.data())
def test_split_keeps_the_order_and_the_limit(shape, most, data):
    box = data.draw(boxes_in(shape))
    pieces = list(boxes.split(box, most))
    assert max(map(boxes.volume, pieces)) <= most
    values = counting(shape)
    assert [n for piece in pieces for n in values[boxes.index(piece)].flat] == list(values[boxes.index(box)].flat)


@given(shapes, st.data())
def test_coverage_agrees_with_counting(shape, data):
    parts = data.draw(partitions(boxes.whole(shape)))
    assert boxes.covers_once(shape, parts)
    changed = parts[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=2))
    counts = np.zeros(shape, int)
    for box in changed:
        counts[boxes.index(box)] += 1
    assert boxes.covers_once(shape, changed) == (counts == 1).all()


def test_an_overlap_cannot_make_up_for_a_hole():
    halves = [((range(2),), lazy([0, 1])), ((range(1, 3),), lazy([1, 2]))]
    with pytest.raises(ValueError, match="exactly once"):
        tile((4,), halves)


@given(shapes, st.data())
def test_chains_of_views(shape, data):
    expected = counting(shape)
    tensor = lazy(expected)
    for step in data.draw(st.lists(st.sampled_from(["window", "permute", "reshape", "tile", "concat"]), max_size=5)):
        if step == "window":
            box = data.draw(boxes_in(expected.shape))
            tensor, expected = tensor.window(box), expected[boxes.index(box)]
        elif step == "permute":
            axes = data.draw(st.permutations(range(expected.ndim)))
            tensor, expected = tensor.permute(*axes), expected.transpose(axes)
        elif step == "reshape":
            rows = data.draw(st.sampled_from([n for n in range(1, expected.size + 1) if expected.size % n == 0]))
            expected = expected.reshape(rows, -1)
            tensor = tensor.reshape(expected.shape)
        elif step == "tile":
            parts = data.draw(partitions(boxes.whole(expected.shape)))
            tensor = tile(expected.shape, [(box, tensor.window(box)) for box in reversed(parts)])
        elif expected.ndim:
            axis = data.draw(st.integers(0, expected.ndim - 1))
            tensor, expected = concat([tensor, lazy(-expected)], axis), np.concatenate([expected, -expected], axis)
    assert_reads_as(pickle.loads(pickle.dumps(tensor)), expected, data)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    path = tmp_path_factory.mktemp("storage") / "numbers"
    np.arange(2000).tofile(path)
    return Storage.of_file(path)


@given(shapes, st.sampled_from([8, 100, 1 << 20]), st.sampled_from([0, 64, 1 << 20]), st.data())
def test_stored_tensors_with_any_strides(storage, shape, scratch, gap, data):
    strides, offset = tuple(data.draw(st.integers(0, 90)) for _ in shape), data.draw(st.integers(0, 99))
    expected = torch.arange(2000).as_strided(shape, strides, offset).numpy()
    with patch.multiple(strided, SCRATCH_BYTES=scratch, GAP_BYTES=gap):
        assert_reads_as(storage.tensor(INT64, shape, offset, strides), expected, data)


@given(st.integers(2, 40), st.integers(1, 40), st.integers(0, 9), st.integers(8, 300), st.integers(1, 4), st.data())
def test_transposed_storage_through_shared_tiles(storage, rows, columns, gap, tile_size, workers, data):
    expected = torch.arange(2000).as_strided((rows, columns), (1, rows + gap), 3).numpy()
    tensor = storage.tensor(INT64, (rows, columns), 3, (1, rows + gap))
    wanted = data.draw(st.lists(boxes_in(tensor.shape), max_size=12))
    with patch.multiple(transposed, TILE_BYTES=8 * tile_size, TILES_PER_BAND=2, LEAST_ELEMENTS=0, LINE=2):
        assert transposed.is_transposed(tensor.shape, tensor.strides)
        assert_reads_as(tensor, expected, data)
        with mapped(tensor.read, wanted, workers) as results:
            for box, values in zip(wanted, results, strict=True):
                assert np.array_equal(values, expected[boxes.index(box)])


@pytest.mark.parametrize(
    ("shape", "offset", "strides"),
    [
        ((2001,), 0, (1,)),
        ((10,), 1991, (1,)),
        ((10,), 20, (-1,)),
        ((-1,), 0, (1,)),
        ((1 << 40,), 0, (0,)),
        ((1,) * 40, 0, None),
        ((2.0,), 0, None),
    ],
)
def test_a_tensor_must_lie_inside_its_storage(storage, shape, offset, strides):
    with pytest.raises(ValueError, match="tensor"):
        storage.tensor(INT64, shape, offset, strides)


def test_a_file_that_shrinks_while_it_is_read(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100))
    tensor = Storage.of_file(tmp_path / "file").as_bytes()
    (tmp_path / "file").write_bytes(bytes(50))
    with pytest.raises(DamagedCheckpointError, match="changed while it was being read"):
        tensor.read()


@given(st.lists(st.tuples(st.sampled_from(["u1", "i2", "i4", "i8"]), shapes), min_size=1, max_size=4), st.data())
def test_joined_bytes_can_be_cut_anywhere(parts, data):
    arrays = [(counting(shape) * 1234567).astype(dtype) for dtype, shape in parts]
    expected = np.frombuffer(b"".join(array.tobytes() for array in arrays), "u1")
    box = data.draw(boxes_in(expected.shape))
    assert np.array_equal(join_bytes(map(lazy, arrays)).read(box), expected[boxes.index(box)])


@dataclass(frozen=True)
class Negated(Computed):
    source: LazyTensor
    step: tuple

    @property
    def grain(self):
        return self.step

    def compute(self, box, out):
        assert box == boxes.aligned(box, self.step, self.shape)
        assert out.flags.c_contiguous
        out[...] = -self.source.read(box)


@given(shapes, st.integers(1, 30), st.data())
def test_a_kernel_sees_only_aligned_boxes(shape, piece, data):
    grain = tuple(data.draw(st.integers(1, 4)) for _ in shape)
    with patch.object(computed, "PIECE", piece):
        assert_reads_as(Negated(INT64, shape, lazy(counting(shape)), grain), -counting(shape), data)


def test_threads_share_a_reduction_and_keep_its_order():
    calls = []

    @dataclass(frozen=True)
    class Firsts(Reduction):
        def partial(self, box):
            calls.append(box)
            return self.source.read(box)[0]

        def combine(self, partials):
            return np.array(partials)

    reduction = Firsts(INT64, (500,), lazy(np.arange(1000)))
    with patch.object(tensors, "PIECE", 2), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: reduction.read().tolist(), range(16)))
    assert results == [list(range(0, 1000, 2))] * 16
    assert len(calls) == 500


def test_identical_compares_bits():
    assert identical(lazy([1.0, math.nan]), concat([lazy([1.0]), lazy([math.nan])]))
    assert not identical(lazy([1.0, 0.0]), lazy([1.0, -0.0]))


def edge_values(dtype):
    """Every 16-bit value; for wider ones, both sides of every rounding boundary of both 16-bit types."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)
    if dtype.itemsize == 2:
        return every.view(dtype)
    centres = torch.cat([every.view(narrow).double() for narrow in (torch.float16, torch.bfloat16)])
    ties = ((centres + centres.roll(1)) / 2).float()
    nudged = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    return torch.cat([centres.float(), *nudged]).to(dtype)


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_casts_round_as_torch_does(source, target):
    values = edge_values(source)
    values = values[values.to(getattr(torch, target)).isfinite() | ~values.isfinite()]
    got, expected = to_torch(cast(lazy(values), BY_NAME[target], "w")), values.to(getattr(torch, target))
    assert torch.equal(got.isnan(), expected.isnan())
    assert torch.equal(bits(got[~got.isnan()]), bits(expected[~expected.isnan()]))


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (65520.0, torch.float32, "float16"),
        (-7e4, torch.bfloat16, "float16"),
        (3.4e38, torch.float32, "bfloat16"),
        (1e39, torch.float64, "float32"),
    ],
)
def test_a_cast_that_overflows_is_refused(value, source, target):
    with pytest.raises(OptionError, match=f"w has values too large for {target}"):
        cast(lazy(torch.tensor([0, value], dtype=source)), BY_NAME[target], "w").read()
