"""Serve the OpenAI API from several replicas of a model, with Ray Serve.

pip install '.[ray]'  # in the checkout
python examples/ray_serve.py --replicas 2
"""

import argparse
import os
import threading
from contextlib import suppress

import nextoken
from nextoken.batch.local_ray import LOCAL, connected
from nextoken.server.app import create_app

parser = argparse.ArgumentParser(description="Serve replicas of a model with Ray Serve.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--replicas", type=int, default=2)
parser.add_argument("--threads", type=int, default=1, help="for each replica")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--ray", default=LOCAL, help="a cluster's address")
options, key = parser.parse_args(), os.environ.get("NEXTOKEN_API_KEY")


def replica():
    """Runs once in each replica, which has its own model, batch and cache."""
    return create_app(nextoken.load(options.model, threads=options.threads), api_key=key)


with connected(options.ray, serving=True), suppress(KeyboardInterrupt):
    from ray import serve

    deployment = serve.deployment(
        serve.ingress(replica)(),
        name="nextoken",
        num_replicas=options.replicas,
        max_ongoing_requests=64,  # Serve's default is too few to fill a batch
        ray_actor_options={"num_cpus": options.threads},
        logging_config={"enable_access_log": False},
    )
    serve.start(http_options={"host": "127.0.0.1", "port": options.port})
    serve.run(deployment.bind())
    print(f"Serving at http://127.0.0.1:{options.port}/v1", flush=True)
    threading.Event().wait()
