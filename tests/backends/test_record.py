import sys
import threading

from kvtier.backends.record import header_for
from kvtier.protocol.keys import KEY_BYTES


def test_other_threads_run_while_a_chunk_is_hashed():
    """Else each checksum stops the server's loop and all other I/O, as it does with xxhash 3."""
    payload, gate, ran = memoryview(bytes(16 << 20)), threading.Lock(), []
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so a thread has the GIL until it gives it up
    try:
        with gate:
            other.start()
        assert any(header_for(bytes(KEY_BYTES), payload) and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
