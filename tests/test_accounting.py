from support import python


def test_memory_counts_each_thing_once_and_returns_to_zero():
    python("""
        weight = rand(64, 32, 3, 3)
        conv = pc.Conv2d(weight, padding=1)
        assert pc.memory().weights == (weight.nbytes, weight.nbytes)
        for size in (8, 9, 40):
            conv(rand(1, 32, size, size))
        held = pc.memory()
        assert held.weights.current % weight.nbytes == 0 and held.weights.current > weight.nbytes
        assert held.primitives.current == pc.stats().nbytes > 0
        assert held.scratch.current >= 32 * 40 * 40 * 4  # The input, reordered.
        assert held.total.current == sum(kind.current for kind in held[:-1])
        del conv
        pc.set_default(pc.PrimitiveCache())
        assert [kind.current for kind in pc.memory()] == [0] * 5
        assert all(after.peak >= before.current for after, before in zip(pc.memory(), held))
    """)


def test_threads_share_entries_and_their_buffers_go_with_them():
    python(
        """
        x, ready, done = rand(1, 16, 30, 30), threading.Barrier(65), threading.Event()
        def work():
            pc.max_pool2d(x, 2)
            ready.wait()
            done.wait()
        threads = [threading.Thread(target=work) for _ in range(64)]
        for thread in threads:
            thread.start()
        ready.wait()
        assert (pc.stats().entries, pc.stats().misses) == (1, 1)
        assert pc.memory().scratch.current % 64 == 0 and pc.memory().scratch.current >= 64 * x.nbytes
        done.set()
        for thread in threads:
            thread.join()
        assert pc.memory().scratch.current == 0
    """,
        OMP_NUM_THREADS="1",
    )
