"""Run once, before the first `flwr run`. Prints the --node-config of each SuperNode."""

from digits_app import task

import fedforget

service = fedforget.connect()
model = service.register_model(
    "digits", task.make_net(), architecture="mlp", input_shape=(1, 8, 8), training=task.TRAINING
)
model.upload_holdout(task.DATA.test.inputs, task.DATA.test.labels)
for partition, client in enumerate(["oslo", "turin", "lyon"]):
    token = service.create_token("site", models=[model.name], client=client).token
    print(f"partition={partition} fedforget-client='{client}' fedforget-token='{token}'")
