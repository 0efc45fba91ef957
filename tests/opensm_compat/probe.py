"""Run on a lab host: prints the attributes of every linked port and port 0, in hexadecimal, by table and port."""

import json
from collections import defaultdict

from lab.readback import DOWN, NODE_INFO, PORT_INFO, SWITCH, SWITCH_INFO, Port, read_fabric

DESCRIPTION, PKEYS, SL_TO_VL, ARBITRATION = 0x10, 0x16, 0x17, 0x18


def main():
    local_port = Port()
    fabric, device_state = read_fabric(local_port), defaultdict(dict)

    def read_hex(route, attribute, *modifiers, size=64):
        return b"".join(
            data[:size] for data in local_port.get_attributes([(route, attribute, modifier) for modifier in modifiers])
        ).hex()

    for route in [*fabric.routes, *((*fabric.routes[switch], number) for switch, number, _ in fabric.hosts)]:
        node, description = local_port.get_attributes([(route, NODE_INFO, 0), (route, DESCRIPTION, 0)])
        name, numbers = description.rstrip(b"\0").decode(), range(node[3] + 1 if node[2] == SWITCH else 1)
        if node[2] == SWITCH:
            device_state["switch_info"][name] = read_hex(route, SWITCH_INFO, 0, size=20)
        for number in numbers:
            port, info = f"{name}:{number}", read_hex(route, PORT_INFO, number)
            if not number or bytes.fromhex(info)[32] & 15 > DOWN:
                device_state["port_info"][port] = info
                device_state["pkeys"][port] = read_hex(route, PKEYS, number << 16)
                device_state["sl_to_vl"][port] = read_hex(
                    route, SL_TO_VL, *(source << 8 | number for source in numbers), size=8
                )
                device_state["arbitration"][port] = read_hex(
                    route, ARBITRATION, 1 << 16 | number, 3 << 16 | number, size=16
                )
    print(json.dumps(device_state))


if __name__ == "__main__":
    main()
