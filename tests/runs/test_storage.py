import errno
import fcntl
import itertools
import json
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import pg_jax as pg
from pg_jax.runs import placement
from pg_jax.storage import files
from tests.runs.toys import ENV, Runs, assert_same_bits, sweep, walk

GRID = {"drift": [1.0, 2.0]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "grid",
    [
        None,
        {"drift": {"=1+1": 1, "é/<b>": 2}, "num_envs": [1, 2]},
        [{"max_grad_norm": np.inf}, {"activation": "relu"}],
    ],
)
def test_a_folder_reads_back_what_the_sweep_returned(tmp_path, grid):
    results = sweep(grid=grid, seeds=[5, 1, 3], out=tmp_path / "a" / "b")
    assert_same_bits(results, sweep(grid=grid, seeds=[5, 1, 3]))
    assert_same_bits(results, pg.load(tmp_path / "a" / "b"))
    assert_same_bits(results, pg.load(tmp_path / "a" / "b" / "results.nc"))


def test_the_folder_says_what_made_it_and_holds_no_pickle(tmp_path):
    sweep(out=tmp_path, save_policies=True)
    manifest = json.loads((tmp_path / "experiment.json").read_text())
    assert manifest["format_version"] == 2
    assert manifest["configuration"]["settings"]["drift"] == 1
    assert {"jax", "gymnax", "pg_jax", "device"} < set(manifest["machines"][0])
    for file in (tmp_path / "chunks").iterdir():
        assert all(array.dtype != object for array in np.load(file, allow_pickle=False).values())
    (tmp_path / "experiment.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(pg.InputError, match="format version 3"):
        pg.load(tmp_path)


def test_only_missing_seeds_are_run(tmp_path):
    made = Runs()
    first = sweep(grid=GRID, seeds=4, out=tmp_path)
    assert_same_bits(first, sweep(grid=GRID, seeds=4, out=tmp_path, callback=made))
    assert made == []
    more = sweep(grid=GRID, seeds=6, out=tmp_path, callback=made)
    assert sorted(made) == [(0, 4), (0, 5), (1, 4), (1, 5)]
    assert_same_bits(more, sweep(grid=GRID, seeds=6))
    assert_same_bits(sweep(grid=GRID, seeds=[3, 1], out=tmp_path, callback=made), more.sel(seed=[3, 1]))
    assert len(made) == 4
    assert_same_bits(pg.load(tmp_path / "results.nc"), more)


def interrupt(chunk):
    raise KeyboardInterrupt


def test_an_interrupted_sweep_can_be_read_and_keeps_its_chunk_size(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_MOST_ON_A_CORE", 2)
    monkeypatch.setattr(placement, "cores", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        sweep(seeds=16, chunk_size=None, out=tmp_path, callback=interrupt)
    with pytest.warns(UserWarning, match="of 16 runs"):
        partial = pg.load(tmp_path)
    done = int(partial["finished"].sum())
    assert done in (2, 4)
    assert pg.stats.summary(partial)["missing"].item() == 16 - done
    monkeypatch.undo()
    chunks = []
    resumed = sweep(seeds=16, chunk_size=None, out=tmp_path, callback=chunks.append)
    assert [chunk.sizes["run"] for chunk in chunks] == [2] * (8 - done // 2)
    assert_same_bits(resumed, sweep(seeds=16))


def flip_a_value(file):
    member = zipfile.ZipFile(file).read("values/draw.npy")
    file.write_bytes(file.read_bytes().replace(member, member[:-1] + bytes([member[-1] ^ 1])))


@pytest.mark.parametrize(
    "damage", [lambda f: os.truncate(f, 0), lambda f: os.truncate(f, f.stat().st_size // 2), flip_a_value]
)
def test_a_damaged_chunk_alone_is_run_again(tmp_path, damage):
    whole, made = sweep(out=tmp_path), Runs()
    damage(tmp_path / "chunks" / "0-2-2.npz")
    os.truncate(tmp_path / "results.nc", 100)
    (tmp_path / "chunks" / ".left.partial").write_text("by a killed process")
    with pytest.warns(UserWarning, match="0-2-2.npz is cut off"):
        assert_same_bits(sweep(out=tmp_path, callback=made), whole)
    assert made == [(0, 2), (0, 3)]
    assert len(list(tmp_path.glob("chunks/0-2-2.npz.*.damaged"))) == 1
    assert_same_bits(pg.load(tmp_path / "results.nc"), whole)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("room", range(6))
def test_a_full_disk_at_any_write_loses_nothing(tmp_path, monkeypatch, room):
    left = iter(range(room))

    def fsync(descriptor):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        sweep(out=tmp_path)
    assert not list(tmp_path.rglob("*.partial"))
    made = Runs()
    assert_same_bits(sweep(out=tmp_path, callback=made), sweep())
    assert len(made) == 8 - 2 * max(room - 1, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": walk(noise=2)}, "noise was 1.0 and is now 2.0"),
        ({"steps": 200}, "steps was 100 and is now 200"),
        ({"env_params": {"gravity": 1}}, "gravity was 9.8 and is now 1.0"),
        ({"grid": {"drift": [2.0, 1.0]}}, r"drift was \[1.0, 2.0\] and is now \[2.0, 1.0\]"),
        ({"grid": {"drift": {"a": 1.0, "b": 2.0}}}, "grid labels"),
        ({"grid": [{"drift": 1.0}, {"drift": 2.0}]}, "grid points"),
        ({"eval_episodes": 1}, "eval_episodes was 0 and is now 1"),
    ],
)
def test_a_different_experiment_is_refused_by_name(tmp_path, change, message):
    sweep(grid=GRID, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(pg.InputError, match=message):
        sweep(**{"grid": GRID, "out": tmp_path} | change)
    assert contents(tmp_path) == before


def test_any_flipped_bit_in_the_list_of_members_is_found_or_harmless(tmp_path):
    path, arrays = tmp_path / "chunk.npz", {"values/a": np.arange(3.0), "policy/b": np.ones(2), "values/c": 7}
    files.write_arrays(path, arrays)
    whole, found = path.read_bytes(), 0
    for place, bit in itertools.product(range(whole.index(b"PK\x01\x02"), len(whole)), range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        try:
            read = files.read_arrays(path, lambda name: name.startswith("values/"))
        except files.DamagedFile:
            found += 1
        else:
            assert {k: x.tolist() for k, x in read.items()} == {"values/a": [0, 1, 2], "values/c": 7}
    assert found > 1000


def test_a_chunk_that_the_system_cannot_read_just_now_stays_where_it_is(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    sweep(out=tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(zipfile, "ZipFile", fail)
    with pytest.raises(OSError, match="Input/output"):
        sweep(out=tmp_path)
    assert contents(tmp_path) == before


def test_a_manifest_that_lacks_any_key_gets_a_clear_error(tmp_path):
    sweep(out=tmp_path)
    whole = (tmp_path / "experiment.json").read_text()
    for part in (None, "configuration", "layout", "chunking"):
        for key in json.loads(whole)[part] if part else json.loads(whole):
            manifest = json.loads(whole)
            del (manifest[part] if part else manifest)[key]
            (tmp_path / "experiment.json").write_text(json.dumps(manifest))
            for call in (pg.load, lambda out: sweep(out=out)):
                with pytest.raises(pg.InputError, match=f"experiment.json is damaged.*lacks '{key}'"):
                    call(tmp_path)


def test_nothing_is_saved_over_the_files_of_a_folder(tmp_path):
    run = pg.train(walk(), ENV, steps=100, out=tmp_path)
    before = contents(tmp_path)
    for path in before:
        for write in (run.save, lambda path: pg.to_csv(run.curves, path)):
            with pytest.raises(pg.InputError, match="is part of the results"):
                write(path)
    assert contents(tmp_path) == before
    assert run.save(tmp_path).exists()


def test_seeds_that_were_asked_for_by_mistake_are_forgotten(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        sweep(seeds=200_000, out=tmp_path, callback=interrupt)
    results = sweep(seeds=64, out=tmp_path)
    assert_same_bits(pg.load(tmp_path), results)
    assert_same_bits(pg.load(tmp_path / "results.nc"), results)


def test_a_read_only_folder_gives_what_is_finished(tmp_path, monkeypatch):
    def train():
        return pg.train(walk(), ENV, steps=100, out=tmp_path / "run").curves

    def fail(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    results, curves = sweep(out=tmp_path / "sweep"), train()
    # A stand-in, since permissions do not bind root.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    for name in ("fsync", "unlink", "rename"):
        monkeypatch.setattr(os, name, fail)
    monkeypatch.setattr(fcntl, "flock", fail)
    assert_same_bits(sweep(out=tmp_path / "sweep"), results)
    assert_same_bits(train(), curves)
    with pytest.raises(pg.InputError, match="is read-only, and not finished"):
        sweep(out=tmp_path / "sweep", seeds=9)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_marker_left_where_there_is_no_flock_is_named(tmp_path, monkeypatch):
    def flock(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)
    (tmp_path / ".lock").write_text("12345\nanother-node\n")
    with pytest.raises(pg.InputError, match=f"remove {tmp_path / '.lock'}"):
        sweep(out=tmp_path)
    (tmp_path / ".lock").unlink()
    assert_same_bits(sweep(out=tmp_path), sweep())


def test_foreign_folders_and_files_are_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    with pytest.raises(pg.InputError, match="holds other files, such as thesis.tex"):
        sweep(out=tmp_path)
    with pytest.raises(pg.InputError, match="is a file"):
        sweep(out=tmp_path / "thesis.tex")
    with pytest.raises(pg.InputError, match="has no experiment.json"):
        pg.load(tmp_path)
    assert contents(tmp_path) == {tmp_path / "thesis.tex": b"precious"}


def test_a_chunk_from_another_experiment_is_never_mixed_in(tmp_path):
    sweep(out=tmp_path / "a")
    sweep(walk(drift=2), out=tmp_path / "b")
    shutil.copy(tmp_path / "b/chunks/0-0-2.npz", tmp_path / "a/chunks")
    with pytest.raises(pg.InputError, match="0-0-2.npz belongs to a different experiment"):
        pg.load(tmp_path / "a")


def test_a_mistake_leaves_no_folder(tmp_path):
    with pytest.raises(pg.InputError):
        pg.sweep(pg.a2c(lambda batch: 1.0), ENV, steps=256, seeds=2, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_second_writer_is_refused_until_the_first_dies(tmp_path):
    hold = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    command = [sys.executable, "-c", hold, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(pg.InputError, match="Another sweep or run is writing"):
            sweep(out=tmp_path)
        first.kill()

    def intrude(chunk):
        with pytest.raises(pg.InputError, match="Another sweep or run is writing"):
            sweep(out=tmp_path)

    assert_same_bits(sweep(out=tmp_path, callback=intrude), sweep())
