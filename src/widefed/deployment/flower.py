"""A Flower app's `ServerApp` and `ClientApp`, and the conversion of messages to and from Flower's."""

import gc
import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, RecordDict
from flwr.app import Message as FlowerMessage
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from widefed.callbacks.progress_bar import ProgressBar
from widefed.deployment.messages import NOT_A_SITE, Message
from widefed.deployment.plan import Plan
from widefed.deployment.server import serve
from widefed.deployment.site import LOCAL_SETTINGS, Site
from widefed.deployment.site_table import NotASite
from widefed.errors import InputError, unknown
from widefed.io import folder as files

POLL_SECONDS = 0.2
UNKNOWN_ERROR = 0  # Flower's code for a failure of no particular kind.
NODE_CONFIG_KEYS = ("site", "data", *LOCAL_SETTINGS)

_log = logging.getLogger("flwr")


def to_records(message: Message) -> RecordDict:
    fields = ConfigRecord({"json": json.dumps(message.fields)})
    arrays = {name: Array(each.detach().cpu().numpy()) for name, each in message.tensors.items()}
    return RecordDict({"fields": fields, "tensors": ArrayRecord(arrays)})


def from_records(content: RecordDict) -> Message:
    tensors = {name: torch.tensor(each.numpy()) for name, each in content.array_records["tensors"].items()}
    return Message(dict(json.loads(str(content.config_records["fields"]["json"]))), tensors)


class FlowerTransport:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def online_nodes(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def send_and_receive(self, requests: Mapping[int, Message], timeout: float) -> dict[int, Message | None]:
        deadline = time.monotonic() + timeout
        # A request expires with its round, so that a site which comes back does not work through old ones.
        outgoing = [FlowerMessage(to_records(r), node, "train", ttl=timeout) for node, r in requests.items()]
        sent = zip(self._grid.push_messages(outgoing), requests, strict=False)
        pending = {message_id: node for message_id, node in sent if message_id}
        replies: dict[int, Message | None] = dict.fromkeys(requests.keys() - pending.values())
        while pending and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            for reply in self._grid.pull_messages(list(pending)):
                node = pending.pop(reply.metadata.reply_to_message_id)
                if not reply.has_error():
                    try:
                        replies[node] = from_records(reply.content)
                    except (KeyError, TypeError, ValueError, EOFError):
                        replies[node] = Message()
                elif time.monotonic() < deadline:  # Later, the error only says that the request has expired.
                    replies[node] = None
        return replies


def _site(app: Path, context: Context) -> Site:
    config = dict(context.node_config)
    if not config.keys() >= {"site", "data"}:
        raise NotASite("""Start the SuperNode with --node-config 'site="NAME" data="FILE"'.""")
    if extra := config.keys() - NODE_CONFIG_KEYS:
        raise unknown("key of --node-config", min(extra), NODE_CONFIG_KEYS)
    name = str(config.pop("site"))
    path = Path(str(config.pop("data"))).expanduser()
    home = Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr") / "widefed"
    return Site(Plan.read(app), name, path, home, config)


def server_app(app: Path) -> ServerApp:
    """`app` is the folder that `widefed deploy` wrote, as Flower has unpacked it."""
    server = ServerApp()

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        config = context.run_config
        folder = Path(str(config["out"])).expanduser().absolute()
        rounds, wait = int(config["rounds"]), float(config["wait"])
        with ProgressBar(log=True) as reporter:
            serve(Plan.read(app), FlowerTransport(grid), folder, rounds, wait, reporter)
        _log.info("Report: %s", folder / files.REPORT)

    return server


def client_app(app: Path) -> ClientApp:
    client = ClientApp()

    @client.train()
    def reply(request: FlowerMessage, context: Context) -> FlowerMessage:
        content: RecordDict | Error
        try:
            content = to_records(_site(app, context).reply(from_records(request.content)))
        except NotASite as error:
            _log.warning("widefed: %s", error)
            content = to_records(NOT_A_SITE)
        except Exception as error:
            # Flower would send the server the error's text, which can quote a cell of the table.
            _log.error("widefed: %s", error, exc_info=not isinstance(error, InputError))
            content = Error(UNKNOWN_ERROR, "The reason is in the site's own log.")
        gc.freeze()  # The process ends after this reply, and would spend its exit collecting garbage.
        return FlowerMessage(content, reply_to=request)

    return client
