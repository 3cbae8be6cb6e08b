"""Connections that were opened and used before iteration keep working."""

import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from aioloader import AioLoader
from tests.support import PATIENCE, flat


class OverGrpc:
    def __init__(self, channel):
        self.double = channel.unary_unary("/Store/Double")

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return int(self.double(b"%d" % index, timeout=PATIENCE))


@pytest.mark.parametrize("workers", [None, 4])
def test_a_grpc_channel(workers):
    double = grpc.unary_unary_rpc_method_handler(lambda request, _: b"%d" % (2 * int(request)))
    with ThreadPoolExecutor(4) as pool:
        server = grpc.server(
            pool, [grpc.method_handlers_generic_handler("Store", {"Double": double})]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            dataset = OverGrpc(channel)
            assert dataset[21] == 42
            loader = AioLoader(dataset, batch_size=8, num_workers=workers)
            for _ in range(3):
                got = [(batch, dataset[1000]) for batch in loader]
                assert flat(batch for batch, _ in got) == list(range(0, 80, 2))
                assert {answer for _, answer in got} == {2000}
        server.stop(None).wait()


class Doubler(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(b"%08d" % (2 * int(line)))


class OverTcp:
    def __init__(self, connection):
        self.connection = connection

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.connection.sendall(b"%d\n" % index)
        return int(self.connection.recv(8, socket.MSG_WAITALL))


@pytest.mark.parametrize("workers", [None, 4])
def test_one_tcp_connection_for_the_dataset_and_the_training_loop(workers):
    with socketserver.TCPServer(("127.0.0.1", 0), Doubler) as server:
        serving = threading.Thread(target=server.handle_request)
        serving.start()
        with socket.create_connection(server.server_address) as connection:
            dataset = OverTcp(connection)
            assert dataset[21] == 42
            loader = AioLoader(dataset, batch_size=4, num_workers=workers, transform=abs)
            with pytest.warns(RuntimeWarning, match="dataset.connection is an open socket"):
                got = [(batch, dataset[1000]) for _ in range(3) for batch in loader]
        serving.join()
    assert flat(batch for batch, _ in got) == list(range(0, 400, 2)) * 3
    assert {answer for _, answer in got} == {2000}
