"""Feed mutated bytes to the parsers that cotrain has of its own. Each must work or raise CotrainError.

python scripts/fuzz.py                                # every target, for ten minutes of CPU each
python scripts/fuzz.py mp4 --seconds 60
python scripts/fuzz.py mp4 --first 137 --cases 1      # case 137 again

A case fails if it raises anything else, takes more than five seconds of CPU, or asks for more than 512 MiB. A case is a
function of its target and number. The limit on memory needs Linux.
"""

import argparse
import faulthandler
import io
import json
import logging
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from cotrain.errors import CotrainError, DataFault, Outage

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' writers

CASE_CPU_S, CASE_BYTES = 5, 512 << 20
ODD_BYTES = [b"\0", b"\1", b"\x7f", b"\x80", b"\xff", b"\0\0\0\0", b"\0\0\0\1", b"\x7f\xff\xff\xff", b"\xff" * 8]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    1.5,
    2**31 - 1,
    2**62,
    "-1",
    "0",
    "999999",
    "",
    "../a",
    "{SPLIT}",
    "\0",
    "\ud800",
]
ODD_VALUES += ["string", "bool", "uint8", "uint64", "float16", "zlib", "bytes", "none", [], ["-1"], ["-1", "-1"], {}]

Case = Callable[[random.Random], None]  # mutates a sound input and parses it


def mutated(content: bytes, rng: random.Random) -> bytes:
    """Most changes keep the length, as any other spoils every length that holds it."""
    changed = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 4, 16])):
        at, other, size = rng.randrange(len(changed) + 1), rng.randrange(len(changed) + 1), 1 << rng.randrange(7)
        match rng.randrange(12):
            case 0:
                del changed[at:]
            case 1:
                changed[at : at + rng.randrange(2) * size] = rng.randbytes(rng.randrange(2) * size)
            case 2:
                changed[at : at + size] = changed[other : other + size]
            case 3 | 4 | 5:
                odd = rng.choice(ODD_BYTES)
                changed[at : at + len(odd)] = odd
            case 6 | 7 | 8:
                changed[at : at + 1] = bytes((byte + rng.choice([-2, -1, 1, 2])) % 256 for byte in changed[at : at + 1])
            case _:
                changed[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in changed[at : at + 1])
    return bytes(changed)


def mutated_json(content: bytes, rng: random.Random) -> bytes:
    def places(value: Any) -> Iterator[tuple[Any, Any]]:
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    tree = json.loads(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        if found := list(places(tree)):
            (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
            holder[key] = json.loads(json.dumps(rng.choice([rng.choice(ODD_VALUES)] * 2 + [other[other_key]])))
            if rng.random() < 0.2:
                del holder[key]
    return json.dumps(tree).encode()


def write_rlds_of_every_encoding(folder: Path) -> None:
    from tests.formats.rlds_writing import Encoded, Pictures, Ragged, simple_episode, write_rlds

    frames, numbers = np.zeros((2, 8, 8, 3), np.uint8), np.array([[1.5, -2], [3, 4]])
    episode = simple_episode({"png": frames}, numbers, numbers, ["a", "bé"])
    episode["steps"] |= {
        "plain": frames,
        "deflated": Encoded(list(frames), "zlib"),
        "depth": Pictures(np.ones((2, 1, 1, 1), np.float32)),
        "exact": Encoded(list(numbers), "bytes"),
        "varying": Encoded(list(numbers[:, None]), "zlib", (-1, -1)),
        "ragged": Ragged([[1.0], [2.0, 3.0]]),
        "wordings": Ragged([[], ["a"]]),
        "instruction": np.array([[97, 0], [300, 98]]),
        "negative": np.array([-1, 300]),
    }
    write_rlds(folder, [episode | {"episode_metadata": {"path": "a", "good": True}}] * 2)


def read_all_of_rlds(folder: Path) -> None:
    """Goes on after a bad episode, column or camera, and raises the first at the end."""
    from cotrain.formats.rlds.format import Rlds
    from cotrain.storage.local import Folder
    from cotrain.video.frames import EpisodeRows

    dataset = Rlds.open(Folder(str(folder), 0), 10, {"widths": {"ragged": 2, "varying": 2}})
    episodes = np.asarray(dataset.episodes().numbers[:2])
    schema, faults = dataset.schema(episodes), []

    def attempt(read: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return read(*arguments)
        except DataFault as fault:
            faults.append(fault)

    def show(episode: int, camera: str, steps: int) -> None:
        dataset.footage(episode, camera).read(np.arange(steps), EpisodeRows(steps, 10, 0))

    for episode, table in dataset.tables(episodes, [], list(schema.texts.values())):
        faults += [table] * isinstance(table, DataFault)
        if (table := attempt(dataset.table, episode, [], [])) and table.length:
            for column in schema.columns:
                attempt(dataset.rows, episode, [column], range(table.length), 0)
            for camera in schema.cameras.values():
                attempt(show, episode, camera, table.length)
    if dataset.episodes().numbers[-1] < 100:
        dataset.episode_fields(dataset.episode_field_names())
    if faults:
        raise faults[0]


def rlds_target(pattern: str, mutate: Callable[[bytes, random.Random], bytes]) -> Callable[[Path], Case]:
    def prepare(folder: Path) -> Case:
        write_rlds_of_every_encoding(folder)
        read_all_of_rlds(folder)
        originals = {path: path.read_bytes() for path in sorted(folder.glob(pattern))}

        def case(rng: random.Random) -> None:
            path = rng.choice(list(originals))
            path.write_bytes(mutate(originals[path], rng))
            try:
                read_all_of_rlds(folder)
            finally:
                path.write_bytes(originals[path])
                shutil.rmtree(os.environ["COTRAIN_CACHE"], ignore_errors=True)

        return case

    return prepare


def write_hdf5_datasets(folder: Path) -> None:
    """Between them, they have every way to store pictures, numbers and text."""
    from tests.formats.hdf5_files import encoded, numbers, padded, ragged, write_hdf5

    frames, state = np.arange(768, dtype=np.uint8).reshape(4, 8, 8, 3), numbers(0, 4, 14)
    pictures = {"plain": frames, "chunked": {"data": frames, "chunks": (1, 8, 8, 3)}}
    pictures |= {"gzip": {"data": frames, "compression": "gzip"}, "png": ragged(encoded(frames, "PNG"))}
    demo = {f"data/demo_0/obs/{name}_image": stored for name, stored in pictures.items()}
    demo |= {"data/demo_0/actions": {"data": state, "compression": "gzip"}, "mask/valid": np.array([b"demo_0"])}
    attributes = {"env_args": '{"env_kwargs": {"control_freq": 20}}', "ep_meta": '{"lang": "wave"}'}
    write_hdf5(folder / "robomimic/image.hdf5", demo, {"data": attributes})
    arrays = {"observation/head/rgb": np.array(encoded(frames)), "joint_action/vector": state}
    write_hdf5(folder / "robotwin/data/episode0.hdf5", arrays)
    arrays = {"observations/rgb_images/top": padded(encoded(frames)), "puppet/joint_position": state}
    write_hdf5(folder / "h5_ur/pour/success_episodes/val/1/data/trajectory.hdf5", arrays | {"language_raw": ["a"]})
    arrays = {"state/joint/position": state, "action/joint/position": state[:2], "action/joint/index": [1, 3]}
    write_hdf5(folder / "agibot/proprio_stats/1/2/proprio_stats.h5", arrays | {"eye": frames})
    steps = {"action_config": [{"start_frame": 1, "end_frame": 3, "action_text": "reach"}]}
    for name, text in {
        "robotwin/instructions/episode0.json": json.dumps({"seen": ["stack", "pile"]}),
        "h5_ur/RoboMIND_v1_2_instr.csv": ',task,instruction\n0,lift,no\n1,pour,"tip it, slowly"\n',
        "agibot/task_info/task_1.json": json.dumps([{"episode_id": 2, "task_name": "shop", "label_info": steps}]),
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def read_all_of_hdf5(folder: Path) -> None:
    from cotrain.formats.hdf5.format import Hdf5
    from cotrain.storage.local import Folder
    from cotrain.video.frames import EpisodeRows

    dataset = Hdf5.open(Folder(str(folder), 0), 10, {})
    episodes = np.asarray(dataset.episodes().numbers)
    schema = dataset.schema(episodes)
    dataset.episode_fields(dataset.episode_field_names())
    for episode in episodes.tolist():
        if steps := dataset.table(episode, list(schema.columns), list(schema.texts)).length:
            dataset.rows(episode, list(schema.columns), range(steps), 0)
            for camera in schema.cameras.values():
                dataset.footage(episode, camera).read(np.arange(steps), EpisodeRows(steps, 10, 0))


def mutated_hdf5(content: bytes, rng: random.Random) -> bytes:
    """Most of such a file is unused zeros, and it is refused at once if its length changes."""
    if rng.random() < 0.05:
        return mutated(content, rng)
    at = int(rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8))))
    return content[:at] + mutated(content[at : at + 16], rng).ljust(16, b"\0")[:16] + content[at + 16 :]


def mutated_text(content: bytes, rng: random.Random) -> bytes:
    return (mutated_json if content[:1] in b"[{" and rng.random() < 0.8 else mutated)(content, rng)


def hdf5_target(suffixes: tuple[str, ...], mutate: Callable[[bytes, random.Random], bytes]) -> Callable[[Path], Case]:
    def prepare(folder: Path) -> Case:
        write_hdf5_datasets(folder)
        for dataset in folder.iterdir():
            read_all_of_hdf5(dataset)
        originals = {path: path.read_bytes() for path in sorted(folder.rglob("*")) if path.suffix in suffixes}

        def case(rng: random.Random) -> None:
            path = rng.choice(list(originals))
            path.write_bytes(mutate(originals[path], rng))
            try:
                read_all_of_hdf5(folder / path.relative_to(folder).parts[0])
            finally:
                path.write_bytes(originals[path])
                shutil.rmtree(os.environ["COTRAIN_CACHE"], ignore_errors=True)

        return case

    return prepare


def write_videos(folder: Path) -> list[Path]:
    from cotrain.testing import Encoding, write_video

    frames = [np.full((64, 64, 3), 20 * number, np.uint8) for number in range(12)]
    quiet = {"x265-params": "log-level=none:pools=none"}
    encodings = {"h264.mp4": Encoding(keyframe_interval=5), "hevc.mp4": Encoding("libx265", 5, options=quiet)}
    encodings["h264.avi"] = encodings["h264.mp4"]  # which has start codes in place of lengths
    for name, encoding in encodings.items():
        write_video(folder / name, frames, 10, encoding)
    return [folder / name for name in encodings]


def mp4(folder: Path) -> Case:
    from cotrain.video.mp4 import is_cut, listed_samples

    files = [path.read_bytes() for path in write_videos(folder) if path.suffix == ".mp4"]
    assert all(listed_samples(io.BytesIO(content), 12) for content in files)

    def case(rng: random.Random) -> None:
        content = rng.choice(files)
        at = rng.choice([0, *[content.index(b"moov") - 4] * 9])
        file = io.BytesIO(content[:at] + mutated(content[at:], rng))
        is_cut(file)
        listed_samples(file, 12)

    return case


def nal_units(folder: Path) -> Case:
    import av

    from cotrain.video.nal_units import NalUnits

    streams = []
    for path in write_videos(folder):
        with av.open(str(path)) as container:
            decoder, packets = container.streams.video[0].codec_context, container.demux(video=0)
            streams.append((decoder.name, decoder.extradata or b"", [bytes(one) for one in packets if one.size]))

    def case(rng: random.Random) -> None:
        name, header, packets = rng.choice(streams)
        header = mutated(header[:128], rng) + header[128:] if rng.random() < 0.5 else header
        units = NalUnits.of(SimpleNamespace(name=name, extradata=header))
        units.trimmed_header(header)
        packet = av.Packet(mutated(rng.choice(packets), rng) or b"\0")  # empty ones never get this far
        units.refreshes_gradually(packet)
        units.trimmed(packet, is_shown=rng.random() < 0.5)

    return case


def clip_lists(folder: Path) -> Case:
    from cotrain.formats.clips.format import Videos
    from cotrain.storage.local import Folder
    from tests.formats.clip_files import write_lists

    originals = {path: path.read_bytes() for path in write_lists(folder)}

    def read(path: Path) -> None:
        clips = Videos.open(Folder(str(folder), 0), None, {}, path.name)
        clips.episode_fields(clips.episode_field_names())
        read_all_of_clips(clips)

    def case(rng: random.Random) -> None:
        path = rng.choice(list(originals))
        is_json = path.suffix == ".json" and rng.random() < 0.8
        path.write_bytes((mutated_json if is_json else mutated)(originals[path], rng))
        try:
            read(path)
        finally:
            shutil.rmtree(os.environ["COTRAIN_CACHE"], ignore_errors=True)

    for path in originals:
        read(path)
    return case


def tars(folder: Path) -> Case:
    from cotrain.formats.clips.format import Videos
    from cotrain.storage.local import Folder
    from tests.formats.clip_files import clip_bytes, write_tar

    members = {"a.mp4": clip_bytes(0, 4), "a.txt": b"wave", f"{'é' * 120}.mp4": "a.mp4", "a.json": b'{"n": 1}'}
    path = write_tar(folder / "shard.tar", members)
    original = path.read_bytes()
    headers = [at for at in range(0, len(original), 512) if original[at + 257 : at + 262] == b"ustar"]

    def case(rng: random.Random) -> None:
        content, at = bytearray(original), rng.choice(headers)
        if rng.random() < 0.2:
            content[at:] = mutated(original[at : at + 1024], rng) + original[at + 1024 :] * rng.randrange(2)
        else:  # a header whose checksum is wrong gets no further
            content[at + 100 : at + 200] = mutated(original[at + 100 : at + 200], rng).ljust(100)[:100]
            content[at + 156] = rng.choice([content[at + 156]] * 8 + list(b"0125LKSxg"))
            content[at + 148 : at + 156] = b" " * 8
            content[at + 148 : at + 156] = b"%06o\0 " % sum(content[at : at + 512])
        path.write_bytes(content)
        try:
            read_all_of_clips(Videos.open(Folder(str(folder), 0), None, {}, path.name))
        finally:
            shutil.rmtree(os.environ["COTRAIN_CACHE"], ignore_errors=True)

    return case


def read_all_of_clips(clips: Any) -> None:
    episodes = np.asarray(clips.episodes().numbers)
    texts = list(clips.schema(episodes).texts)
    for episode in episodes.tolist():
        clips.table(episode, [], texts)


# Each makes its sound inputs in a folder.
TARGETS: dict[str, Callable[[Path], Case]] = {
    "rlds-shard": rlds_target("*.tfrecord-*", mutated),
    "rlds-metadata": rlds_target("*.json", mutated_json),
    "hdf5": hdf5_target((".hdf5", ".h5"), mutated_hdf5),
    "hdf5-texts": hdf5_target((".json", ".csv"), mutated_text),
    "clip-lists": clip_lists,
    "tar": tars,
    "mp4": mp4,
    "nal-units": nal_units,
}


class TooSlow(BaseException):
    """Not an `Exception`, which a parser might catch."""


@contextmanager
def bounded() -> Iterator[None]:
    """The memory that may still be asked for, and a handler for the timer of CPU time."""

    def stop(*_: object) -> None:
        raise TooSlow

    before, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + CASE_BYTES, before[1]))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_DATA, before)


def outcome(case: Case, target: str, number: int) -> str:
    signal.setitimer(signal.ITIMER_PROF, CASE_CPU_S)
    try:
        case(random.Random(f"{target} {number}"))
    except (Exception, TooSlow) as error:  # noqa: BLE001 - finding these is the point
        # An outage here is a lack of memory, or bad bytes blamed on the storage.
        if isinstance(error, CotrainError) and not isinstance(error, Outage):
            return "refused"
        print(f"{target}, case {number}:\n{traceback.format_exc(-4)}", flush=True)
        return "failed"
    return "read"


def cpu_s() -> float:
    """With that of the processes that run h5py."""
    seconds = time.process_time() + sum(os.times()[2:4])
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2])
    return seconds


def fuzz(target: str, seconds: float, first: int, cases: int | None) -> Counter[str]:
    outcomes = Counter(read=0, refused=0, failed=0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COTRAIN_CACHE"] = f"{folder}/cache"
        case = TARGETS[target](Path(folder, "data"))
        began = cpu_s()  # not the clock: a busy machine must try no fewer cases
        with bounded():
            for number in islice(count(first), cases):
                outcomes[outcome(case, target, number)] += 1
                if outcomes["failed"] == 10 or (number % 16 == 0 and cpu_s() - began > seconds):
                    break
    spent = f"{cpu_s() - began:.0f} s of CPU"
    counts = ", ".join(f"{number:,} {name}" for name, number in outcomes.items())
    print(f"{target}: {outcomes.total():,} cases in {spent}: {counts}", flush=True)
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU, for each target")
    parser.add_argument("--first", type=int, default=0, help="the first case's number")
    parser.add_argument("--cases", type=int, help="stop after so many")
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}; choose from {', '.join(TARGETS)}")
    faulthandler.enable()
    logging.disable(logging.WARNING)
    results = [fuzz(target, given.seconds, given.first, given.cases) for target in given.targets or TARGETS]
    return int(any(outcomes["failed"] for outcomes in results))


if __name__ == "__main__":
    sys.exit(main())
