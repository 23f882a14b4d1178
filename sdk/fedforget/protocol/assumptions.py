"""All that a verdict can rest on without the service having seen it."""

from collections.abc import Sequence

from fedforget.protocol.findings import Assumption
from fedforget.protocol.spec import listed

CLEAN_START = Assumption("clean-start", "The registered weights never saw any client's data.")
RECORDED_ROUNDS = Assumption(
    "recorded-rounds",
    "The rounds that it goes on from were trained from the weights and by the clients that they "
    "name, and sites that acknowledged an exclusion kept its data out.",
)
REMOTE_SITES = Assumption(
    "remote-sites", "Remote sites did as they were told, and said what is so."
)
OWN_DATA = Assumption("own-data", "Each site serves the records that it trained on.")
NO_COPIES = Assumption("no-copies", "No site that stays holds the same records.")
RECORD_IDS = Assumption("record-ids", "The request's ids name the records that are meant.")
HOLDOUT = Assumption("hold-out", "The hold-out is no client's data.")
MODEL_CODE = Assumption(
    "model-code", "The model's code, and what it initialises at random, owe nothing to any client."
)
UPLOAD = Assumption(
    "upload", "The uploaded checkpoint holds no data that an earlier request erased."
)
SUBJECTS = Assumption(
    "subjects",
    "Each site still lists, under the person's number, all their records that it trained on.",
)
RECIPE = Assumption("recipe", "The registered recipe is the one that the sites train by.")
PIPELINE = Assumption(
    "pipeline",
    "The operator's pipeline trained from the start that it was given, with the clients that it "
    "named, and without the excluded data.",
    note="Each round was checked to follow from the one before. That check is a heuristic.",
)


def data_free(tensors: Sequence[str]) -> Assumption:
    statement = f"The tensors that stay as they were ({listed(tensors)}) owe nothing to any client."
    return Assumption("data-free", statement, note="The operator declared it.")
