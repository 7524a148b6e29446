"""The public protocol: messages on `features`, events on `decisions`, statuses on `selections`.

The field names of its structs are their names on the wire.
"""

from typing import Final

# A reader rejects a message or an event of any other version.
PROTOCOL_VERSION: Final = 1
