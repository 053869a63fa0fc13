"""What each host asks of a bucket, in pods of 4 and of 64. The hosts are threads, and the bucket is in memory."""

import collections
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

from MaxText import storage
from MaxText.data.build import split
from MaxText.data.formats import megatron
from MaxText.data.formats.files import File, Listing
from MaxText.data.order import packing
from MaxText.parallel import hosts
from MaxText.store import integrity, trees
from tests.data import samples


class Pod:
    """Stands in for the coordinator and for the bucket's client, and counts each host's requests."""

    def __init__(self, size, monkeypatch):
        self.size = size
        self.requests = collections.Counter()
        self.files = MemoryFileSystem()
        self.files.store.clear()
        self.own = threading.local()
        self.messages = {}
        self.barrier = threading.Barrier(size, timeout=60)
        monkeypatch.setattr(hosts, "place", lambda: (self.own.index, size))
        monkeypatch.setattr(hosts, "_exchange", self.exchange)
        monkeypatch.setattr(storage, "_bucket", lambda _: self)
        monkeypatch.setattr(storage, "locate", epath.Path)
        monkeypatch.setattr(storage, "each", lambda work, items: list(map(work, items)))
        integrity._remembered_checksum.cache_clear()

    def exchange(self, message, *_):
        self.messages[self.own.index] = json.dumps(message)
        self.barrier.wait()
        texts = [self.messages[index] for index in range(self.size)]
        self.barrier.wait()
        return list(map(json.loads, texts))

    def __getattr__(self, operation):
        def request(path, *arguments, **options):
            self.requests[self.own.index] += 1
            found = getattr(self.files, operation)(path.replace("gs:/", ""), *arguments, **options)
            return {name[1:]: entry for name, entry in found.items()} if operation == "find" else found

        return request

    def most_requests(self, work):
        def as_host(index):
            self.own.index = index
            return work()

        self.requests.clear()
        with ThreadPoolExecutor(self.size) as pool:
            self.results = list(pool.map(as_host, range(self.size)))
        return max(self.requests.values())


def test_no_host_asks_more_in_a_larger_pod(tmp_path, monkeypatch):
    samples.write_megatron(tmp_path / "x", np.arange(3 * 128 * 64).reshape(-1, 3).tolist())
    monkeypatch.setattr(packing, "_SCAN", 64)
    monkeypatch.setattr("MaxText.data.formats.files._FETCHED_BYTES", 1)
    checkpoint = epath.Path("gs://looms/checkpoints/5")

    def start():
        listing = Listing([File.at(f"gs://looms/x.{suffix}") for suffix in ("bin", "idx")])
        shard = megatron.open_tokens(megatron.find("gs://looms/x", listing))
        return packing.PackedSequences([shard], packing.Packing(8), scan=split._shared_out).targets

    def save():
        storage.write(checkpoint / f"items/process_{hosts.place()[0]}", b"its shards")
        hosts.gather(None)
        integrity.write_checksums(checkpoint, integrity.HostGroup())

    def resume():
        return hosts.from_first(trees.saved_steps, checkpoint.parent), integrity.find_damage(checkpoint)

    most = {}
    for size in (4, 64):
        pod = Pod(size, monkeypatch)
        for suffix in ("bin", "idx"):
            pod.files.pipe_file(f"/looms/x.{suffix}", (tmp_path / f"x.{suffix}").read_bytes())
        most[size] = [pod.most_requests(start)]
        assert pod.results == [2 * 128 * 64] * size
        most[size] += [pod.most_requests(save), pod.most_requests(resume)]
        assert pod.results == [([5], None)] * size
        assert pod.requests[1] == 1  # Its share of the files, and no listing.
    assert most[64][0] < most[4][0] / 4
    assert most[64][1:] == most[4][1:]
