from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvgM

import fedforget
from fedforget.flower import Recorded

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config

    def make_strategy():
        return FedAvgM(fraction_evaluate=0.0, server_momentum=config["server-momentum"])

    strategy = Recorded(make_strategy, fedforget.connect().model(config["model"]))
    strategy.start(grid, ArrayRecord(), num_rounds=config["rounds"])
