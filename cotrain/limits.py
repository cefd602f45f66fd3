"""Bounds on input, far above real use, so that a mistake is refused before it exhausts memory."""

MIB = 1 << 20

RECIPE_BYTES = 2 * MIB
RECIPE_DEPTH = 32
FOLDER_DEPTH = 32  # in a dataset
RECIPE_VALUES = 1_000_000  # with YAML aliases expanded

JSON_BYTES = 64 * MIB  # a whole .json file, or one line of a .jsonl file
LISTING_BYTES = 4096 * MIB  # a whole .jsonl file, or a metadata table
PATH_CHARACTERS = 4096
EPISODE_ROWS = 100_000_000  # also of a table that episodes share
COLUMN_WIDTH = 1_000_000

FRAME_PIXELS = 8192 * 8192
CANVAS_SIDE = 8192
WINDOW_STEPS = 16_384
VECTOR_WIDTH = 4096  # max_state_dim and max_action_dim
TEXT_LENGTH = 32_768  # token ids
EPOCH_BATCHES = 2**63 - 1  # the most that `len` can return
EPOCH_PASSES = 1_000_000
BATCH_BYTES = 32 * 1024 * MIB  # the images of one rank's batch
CLIP_BYTES = 8192 * MIB  # the decoded frames of one camera in one read
