"""composer [-n N] train.py CONFIG [key=value ...]"""

import llmft

if __name__ == "__main__":
    llmft.main()
