"""The runner as a client of PJRT, on Helio's own plugin. TPU_LIBRARY_PATH is always set, so no test can load libtpu."""

import json

import helio_jax
import jax
import numpy as np
import pytest

DONATING = """HloModule m, input_output_alias={ {0}: (0, {}) }
ENTRY e {
  x = f32[2,3]{0,1} parameter(0)
  pair = (s4[3], pred[]) parameter(1)
  nibbles = s4[3] get-tuple-element(pair), index=0
  y = f32[2,3] add(x, x)
  negated = s4[3] negate(nibbles)
  inner = (s4[3]) tuple(negated)
  ROOT r = (f32[2,3], (s4[3])) tuple(y, inner)
}"""

REPLICATED = """HloModule m, replica_count=3
sum { a = s32[] parameter(0)  b = s32[] parameter(1)  c = add(a, b) }
ENTRY e { x = s32[4] parameter(0)  y = s32[4] all-reduce(x), to_apply=sum  z = subtract(y, x) }"""

SHARDED = """HloModule m, num_partitions=2
ENTRY e { x = s32[6] parameter(0), sharding={devices=[2]<=[2]}  y = s32[6] negate(x), sharding={devices=[2]<=[2]} }"""

PARTITIONED = """HloModule m, num_partitions=2
ENTRY e_spmd { x = s32[3] parameter(0), sharding={devices=[2]<=[2]}  y = s32[3] negate(x) }"""


@pytest.fixture(autouse=True)
def modules(tmp_path):
    (tmp_path / "donating.hlo").write_text(DONATING)
    (tmp_path / "replicated.hlo").write_text(REPLICATED)
    (tmp_path / "sharded.hlo").write_text(SHARDED)
    (tmp_path / "partitioned.hlo").write_text(PARTITIONED)


@pytest.mark.parametrize(
    ("module", "devices"),
    [("donating.hlo", "1"), ("replicated.hlo", "3"), ("sharded.hlo", "2"), ("partitioned.hlo", "2")],
)
def test_repeats_give_the_results_of_the_interpreter(module, devices, run_helio, through_plugin, tmp_path):
    run_helio(module, "--device_type=interpreter", "--report=direct.json")
    through_plugin(module, "--num_repeats=3", "--check_determinism", "--report=plugin.json", HELIO_NUM_DEVICES=devices)
    direct, plugin = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("direct", "plugin"))
    assert plugin["results_fingerprint"] == direct["results_fingerprint"] and len(plugin["run_ms"]) == 3


def test_too_few_devices_are_an_error(through_plugin):
    assert "3 devices" in through_plugin("replicated.hlo", status=1, HELIO_NUM_DEVICES="2")


def test_a_tpu_is_the_plugin_at_its_variable(run_helio, tmp_path):
    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    np.savez(tmp_path / "in.npz", x)
    variables = {"TPU_LIBRARY_PATH": str(helio_jax.library_path()), "HELIO_NUM_DEVICES": "3"}
    run_helio("replicated.hlo", "--device_type=tpu", "--inputs=in.npz", "--outputs=out.npz", **variables)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["arr_0"], x.sum(0) - x)


def test_a_missing_library_gets_its_remedy_and_counters_are_refused_first(run_helio, tmp_path):
    missing = {"TPU_LIBRARY_PATH": str(tmp_path / "absent.so")}
    message = run_helio("donating.hlo", "--device_type=tpu", status=1, **missing)
    assert "absent.so" in message and "pip install libtpu" in message
    message = run_helio("donating.hlo", "--device_type=tpu", "--multipass_profiling", status=1, **missing)
    assert "one pass" in message and "absent.so" not in message


def test_another_library_is_not_taken_for_a_plugin(run_helio):
    assert "GetPjrtApi" in run_helio("donating.hlo", "--pjrt_plugin=libm.so.6", status=1)


def test_the_plugins_profile_has_its_ops(through_plugin, tmp_path):
    through_plugin("donating.hlo", "--profile_dir=logs")
    space = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = [event for plane in space.planes for line in plane.lines for event in line.events]
    assert any(dict(event.stats).get("hlo_module") == "m" for event in events)
