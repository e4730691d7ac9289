"""What `llmft eval` starts for each rank."""

import json
import sys
from typing import Any

from llmft.config import Config
from llmft.training.main import main

if __name__ == "__main__":
    folder, model, *arguments = json.loads(sys.argv[1])

    def evaluation(config: Config) -> Any:
        from llmft.training.evaluation import Evaluation

        return Evaluation(config, folder, model)

    main(evaluation, arguments, trains=False)
