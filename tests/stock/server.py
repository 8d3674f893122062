"""A stock worker. It prints its address, and serves until its input is closed."""

import os
import socket
import sys

import tensorflow as tf

address = sys.argv[1]
if address.endswith(":0"):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
server = tf.distribute.Server(tf.train.ClusterSpec({"worker": [address]}), protocol="grpc")
print(address, flush=True)
sys.stdin.read()
os._exit(0)
