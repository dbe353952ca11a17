"""Long-history ranking that a team can host itself."""

import os

# Both engines read these on import, and report usage unless they are set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
