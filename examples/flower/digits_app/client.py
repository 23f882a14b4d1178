from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits_app import task
from fedforget.flower import join

app = ClientApp()
node = join(app, task.load_partition)


@app.train()
def train(message, context):
    dataset, net = node.retained(context), task.make_net()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    task.train(net, dataset)
    metrics = MetricRecord({"num-examples": len(dataset)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
