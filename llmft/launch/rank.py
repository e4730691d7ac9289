"""What `llmft train` starts for each rank."""

import json
import sys

from llmft.training.main import main

if __name__ == "__main__":
    main(argv=json.loads(sys.argv[1]))
