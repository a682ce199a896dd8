"""Make the Hub repository before training, so that a bad name or token shows at once."""

import sys

from huggingface_hub import HfApi

from cleanrl.runtime.errors import exit_on_failure
from cleanrl.runtime.sharing.upload import hub_address, talking_to_hub

if __name__ == "__main__":
    with exit_on_failure():
        repo_id = hub_address(sys.argv[1]).repo_id
        with talking_to_hub(repo_id):
            HfApi().create_repo(repo_id, exist_ok=True)
