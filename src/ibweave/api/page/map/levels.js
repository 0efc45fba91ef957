// Infers a tree's levels, and their pods, rails and planes, from the links alone. Names only break ties.

const MAX_LEVELS = 6;
const MAX_LEAF_TO_LEAF_FRACTION = 0.25; // of the leaves' neighbours; above it, the fabric is not a tree

/** Returns the groups of boxes of each level, leaves first, or null if the fabric is not a tree. Sets `box.level`. */
export function findLevels(boxes) {
  for (const box of boxes) box.level = Math.max(0, box.node.level - 1);
  for (const box of boxes.filter((box) => box.level === 2 && isLeafWithoutHosts(box))) box.level = 0;
  const byLevel = Map.groupBy(boxes, (box) => box.level);
  const levels = [...byLevel.keys()].sort((first, second) => first - second).map((level) => byLevel.get(level));
  levels.forEach((level, levelIndex) => level.forEach((box) => (box.level = levelIndex)));
  foldHostlessBranches(levels);
  const reachedBoxes = levels[0].flatMap((leaf) => [...leaf.neighbours]);
  const leafToLeafCount = reachedBoxes.filter((box) => box.level === 0).length;
  if (
    levels.length > MAX_LEVELS ||
    (boxes.length > 2 && leafToLeafCount > MAX_LEAF_TO_LEAF_FRACTION * reachedBoxes.length)
  )
    return null;
  return levels.map((level, levelIndex) => groupBySharedNeighbours(level, levelIndex ? levelIndex - 1 : 1));
}

/** A leaf with no hosts is as many hops from the hosts as a core, but has the same spines as another leaf. */
function isLeafWithoutHosts(box) {
  const sharedSpineCounts = new Map();
  for (const spine of box.neighbours) {
    for (const leaf of spine.neighbours)
      if (leaf.level === 0) sharedSpineCounts.set(leaf, (sharedSpineCounts.get(leaf) ?? 0) + 1);
  }
  return [...sharedSpineCounts].some(
    ([leaf, count]) => count > 1 && count >= 0.8 * Math.max(box.neighbours.size, leaf.neighbours.size),
  );
}

/** A few switches above the cores are a branch with no hosts, so they are mirrored to the levels below the top. */
function foldHostlessBranches(levels) {
  const topLevel = levels.findLastIndex((level, levelIndex) => levelIndex < 3 || level.length > levels[2].length / 16);
  for (const box of levels.splice(topLevel + 1).flat()) {
    box.level = Math.max(0, 2 * topLevel - box.level);
    levels[box.level].push(box);
  }
}

/** Groups switches that share most neighbours on `referenceLevel`, so that a missing link changes no group. */
function groupBySharedNeighbours(boxes, referenceLevel) {
  const groups = [];
  const groupsByNeighbour = new Map();
  for (const box of boxes) {
    const reachedBoxes = [...box.neighbours].filter((remoteBox) => remoteBox.level === referenceLevel);
    const sharedCountByGroup = new Map();
    for (const remoteBox of reachedBoxes) {
      for (const group of groupsByNeighbour.get(remoteBox) ?? [])
        sharedCountByGroup.set(group, (sharedCountByGroup.get(group) ?? 0) + 1);
    }
    let [group] =
      [...sharedCountByGroup].find(
        ([{ neighbourCount }, count]) => count > 0.5 * Math.max(neighbourCount, reachedBoxes.length),
      ) ?? [];
    if (!group) {
      groups.push((group = { boxes: [], neighbourCount: reachedBoxes.length }));
      for (const remoteBox of reachedBoxes)
        groupsByNeighbour.set(remoteBox, [...(groupsByNeighbour.get(remoteBox) ?? []), group]);
    }
    group.boxes.push(box);
  }
  return groups.map((group) => group.boxes);
}
