// The API's columns as nodes and links. A Fabric lives until the topology changes; `updateState` refreshes its state.

import { shortenName } from "./text.js";

class Node {
  links = []; // by port number
  alarms = [];

  constructor(id, columns) {
    this.id = id;
    this.name = columns.name[id];
    this.label = shortenName(this.name);
    this.key = this.guid = columns.guid[id];
    this.kind = columns.kind[id];
    this.isSwitch = this.kind === "switch";
    this.level = columns.level[id];
    this.firstPort = columns.first_port[id];
  }

  /** "error", "warning" or undefined. */
  get fault() {
    return getWorstSeverity(this.alarms);
  }
}

class Link {
  alarms = [];

  constructor(id, columns, nodes) {
    this.id = id;
    this.ends = ["near", "far"].map((side) => {
      const [port, node] = [columns[side][id], nodes[columns[`${side}_node`][id]]];
      return { link: this, node, port, number: port - node.firstPort };
    });
  }

  /** GUID:PORT, the API's syntax for a port. */
  get key() {
    return `${this.ends[0].node.guid}:${this.ends[0].number}`;
  }

  get name() {
    return this.ends.map(formatLinkEnd).join(" – ");
  }

  get isUp() {
    return this.state !== "down" && this.state !== "starting";
  }

  /** The value that selects the link's colour, from 0 to 1. */
  get loadFraction() {
    return this.state === "congested" ? 1 : this.load / 100;
  }

  getRemoteEnd(node) {
    return this.ends[0].node === node ? this.ends[1] : this.ends[0];
  }

  getOppositeEnd(end) {
    return this.ends[0] === end ? this.ends[1] : this.ends[0];
  }
}

export const formatLinkEnd = ({ node, number }) => `${node.label}:${number}`;

/** The CSS class and colour of a faulty link. A down link is only a warning, but is drawn as an error to stand out. */
export const getSeverityClass = (link) => (link.fault && link.state === "down" ? "error" : (link.fault ?? ""));

const getWorstSeverity = (alarms) =>
  ["error", "warning"].find((severity) => alarms.some((candidate) => candidate.severity === severity));

export class Fabric {
  #endByPort = new Map(); // by port index

  constructor({ layout, nodes, cables: linkColumns }) {
    this.layout = layout;
    this.nodes = nodes.name.map((_, id) => new Node(id, nodes));
    this.links = linkColumns.near.map((_, id) => new Link(id, linkColumns, this.nodes));
    const ends = this.links.flatMap((link) => link.ends).sort((first, second) => first.port - second.port);
    for (const end of ends) {
      this.#endByPort.set(end.port, end);
      end.node.links.push(end.link);
    }
  }

  updateState({ lid, present, states, state, gbps, load }, { findings: alarms, unlistedAlarmCount }) {
    for (const node of this.nodes) {
      node.lid = lid[node.id];
      node.present = present[node.id];
      node.alarms.length = 0;
    }
    for (const link of this.links) link.alarms.length = 0;
    for (const alarm of alarms) for (const entity of this.getEntitiesAt(alarm.ports)) entity.alarms.push(alarm);
    this.faultyNodes = this.nodes.filter((node) => node.alarms.length && node.fault);
    for (const link of this.links) {
      link.state = states[state[link.id]];
      link.gbps = gbps[link.id];
      link.load = load[link.id];
      // A link may be down on purpose, so it is a fault only if it has an alarm, or if the alarm list is truncated.
      const isUnlistedDownIsl = link.state === "down" && unlistedAlarmCount > 0 && link.ends[1].node.isSwitch;
      const isDegraded = link.state === "slow" || link.state === "errors" || isUnlistedDownIsl;
      link.fault = getWorstSeverity(link.alarms) ?? (isDegraded ? "warning" : undefined);
    }
  }

  getLinkEnd(port) {
    return this.#endByPort.get(port);
  }

  /** The link at each of these port indexes or, for a port with no link, its node. */
  getEntitiesAt(ports) {
    return [
      ...new Set(
        ports.map((port) => this.getLinkEnd(port)?.link ?? this.nodes.findLast((node) => node.firstPort <= port)),
      ),
    ];
  }

  findByKey(key) {
    const [guid, number] = key.split(":");
    const node = this.nodes.find((candidate) => candidate.guid === guid);
    return number ? this.getLinkEnd(node?.firstPort + Number(number))?.link : node;
  }
}
