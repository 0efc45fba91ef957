// The links between two rows of a tree. Those between the same two groups form a *bundle*, which is drawn as one shape
// when there are too many to distinguish.

const MAX_BAND_BUNDLES = 24;

export class Tier {
  constructor(lowerRow, upperRow, boxes) {
    const groupByBox = new Map(upperRow.groups.flatMap((group) => group.boxes.map((box) => [box, group])));
    this.connections = []; // each link, with its two boxes
    this.bundles = lowerRow.groups.flatMap((lower) => {
      const connections = lower.boxes
        .flatMap((box) =>
          box.isls.map((link) => ({ link, lower: box, upper: boxes.get(link.getRemoteEnd(box.node).node) })),
        )
        .filter(({ upper }) => groupByBox.has(upper));
      for (const connection of connections) this.connections.push(connection);
      const byGroup = Map.groupBy(connections, ({ upper }) => groupByBox.get(upper));
      return [...byGroup].map(([upper, members]) => ({ lower, upper, links: members.map(({ link }) => link) }));
    });
    // Bundles within pods do not cross, and are drawn as bands.
    // Those of planes cross every pod, and are drawn as lines.
    this.hasManyBundles = this.bundles.length > Math.max(MAX_BAND_BUNDLES, 2 * lowerRow.groups.length);
    this.#assignSpans("lower", "upper");
    this.#assignSpans("upper", "lower");
  }

  /** Returns the screen coordinates of a bundle's four corners. */
  getOutline({ lower, upper, lowerSpan, upperSpan }) {
    const getX = ({ boxes }, fraction) => {
      const left = boxes[0].x - boxes[0].width / 2;
      return left + fraction * (boxes.at(-1).x + boxes[0].width / 2 - left);
    };
    const [y0, y1] = [lower.boxes[0].top, upper.boxes[0].outerBottom];
    const [x0, x1] = lowerSpan.map((fraction) => getX(lower, fraction));
    const [x3, x2] = upperSpan.map((fraction) => getX(upper, fraction));
    return [x0, y0, x1, y0, x2, y1, x3, y1];
  }

  /** Assigns each bundle a span of the width of its group on `side`, in proportion to its link count. */
  #assignSpans(side, oppositeSide) {
    for (const groupBundles of Map.groupBy(this.bundles, (bundle) => bundle[side]).values()) {
      groupBundles.sort((first, second) => first[oppositeSide].boxes[0].u - second[oppositeSide].boxes[0].u);
      const totalLinkCount = groupBundles.reduce((sum, bundle) => sum + bundle.links.length, 0);
      let assignedLinkCount = 0;
      for (const bundle of groupBundles) {
        bundle[`${side}Span`] = [
          assignedLinkCount / totalLinkCount,
          (assignedLinkCount + bundle.links.length) / totalLinkCount,
        ];
        assignedLinkCount += bundle.links.length;
      }
    }
  }
}
