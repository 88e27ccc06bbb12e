"""A Ray that is confined to this machine.

Ray has no setting for two of the things that this takes, so they reach into its private modules.
"""

from typing import Any
from unittest import mock

import ray
from ray._common.network_utils import build_address, is_localhost  # type: ignore[attr-defined]
from ray._common.tls_utils import add_port_to_grpc_server
from ray._private.node import Node
from ray.serve._private import replica


def start_local_ray(**options: Any) -> None:
    """As `ray.init`. Its ports are on loopback if RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER was 0 when Ray
    was imported, which also keeps it from looking for a route to the internet."""
    # The dashboard's process is the one that reports usage. Ray starts it even with no dashboard,
    # and even with reports off it asks the clouds' metadata addresses where it is. So does the
    # search for TPUs, on any machine that has a VFIO device.
    with mock.patch.object(Node, "start_api_server"):
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **options)


def confine_replica() -> None:
    """Serve opens a gRPC port on all interfaces for each replica, once its constructor has run.
    Called from there on a node that is on loopback, this keeps that port on loopback too."""
    host = ray.util.get_node_ip_address()
    if is_localhost(host):

        def add_port(server: Any, _everywhere: str) -> Any:
            return add_port_to_grpc_server(server, build_address(host, 0))

        mock.patch.object(replica, "add_port_to_grpc_server", add_port).start()
