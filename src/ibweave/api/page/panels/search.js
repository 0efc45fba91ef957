// A search box that suggests nodes by name, GUID or LID.

import { getJson } from "../api.js";
import { createElement } from "../dom.js";
import { compareByName, formatCount } from "../text.js";

const MAX_SUGGESTIONS = 8;

/** Exact matches rank first, then name prefixes, then names that contain all the words, then GUID substrings. */
function findMatches(nodes, text) {
  const query = text.trim().toLowerCase();
  const queryWords = query.split(/\s+/);
  const lid = Number(query.match(/^(?:lid[ :=]?)?(\d{1,5}|0x[0-9a-f]{1,4})$/)?.[1]);
  const guidDigits = query.replaceAll(":", "").match(/^(?:0x|[shr]-)?([0-9a-f]{4,16})$/)?.[1];
  const getRank = (node) => {
    const [name, label] = [node.name.toLowerCase(), node.label.toLowerCase()];
    if (name === query || label === query || node.lid === lid) return 0;
    if (label.startsWith(query)) return 1;
    if (queryWords.every((word) => name.includes(word))) return 2;
    return guidDigits && node.guid.includes(guidDigits) ? 3 : -1;
  };
  const nodesByRank = Map.groupBy(query ? nodes : [], getRank);
  return [0, 1, 2, 3].flatMap((rank) => nodesByRank.get(rank)?.sort(compareByName) ?? []);
}

/** The map has one GUID and one LID for each node, so those of its other ports are looked up at the SM. */
async function searchNodes(fabric, text) {
  const matchingNodes = findMatches(
    fabric.nodes.filter((node) => node.present || node.links.length),
    text,
  );
  if (matchingNodes.length || !/\d/.test(text)) return matchingNodes;
  const nodeRecords = await getJson("nodes", { node: text }).catch(() => []);
  return nodeRecords.flatMap(({ guid }) => fabric.findByKey(guid) ?? []);
}

export function attachSearchBox(input, map, onSelect) {
  const list = createElement("ul", {
    id: `suggestions-${input.ariaLabel.replaceAll(" ", "-")}`,
    role: "listbox",
    hidden: true,
  });
  let matchingNodes = [];
  let suggestions = [];
  let selectedIndex = 0;
  let pendingSearch = null;
  input.after(list);
  Object.assign(input, { role: "combobox", autocomplete: "off", spellcheck: false });
  input.setAttribute("aria-controls", list.id);

  const showRows = (rows) => {
    list.replaceChildren(...rows);
    list.hidden = !rows.length;
    input.ariaExpanded = String(!list.hidden);
  };
  const selectNode = (node) => {
    input.blur();
    onSelect(node);
  };
  const createSuggestionRow = (node, index) =>
    createElement(
      "li",
      { role: "option", ariaSelected: String(index === selectedIndex), onclick: () => selectNode(node) },
      node.name,
      createElement("small", {}, [node.kind, node.lid && `LID ${node.lid}`, node.guid].filter(Boolean).join(" · ")),
    );
  const renderSuggestions = () => {
    suggestions = matchingNodes.slice(0, MAX_SUGGESTIONS);
    const omittedCount = matchingNodes.length - suggestions.length;
    const note = omittedCount
      ? `${formatCount(omittedCount)} more`
      : !matchingNodes.length && input.value.trim()
        ? "No node matches"
        : "";
    showRows([...suggestions.map(createSuggestionRow), ...(note ? [createElement("li.note", {}, note)] : [])]);
  };

  list.onpointerdown = (event) => event.preventDefault(); // or the input would lose focus before the click
  input.onfocus = () => input.select();
  input.onblur = () => showRows((suggestions = []));
  input.oninput = () => {
    const text = input.value;
    pendingSearch = (map.fabric ? searchNodes(map.fabric, text) : Promise.resolve([])).then((nodes) => {
      if (text !== input.value || !input.matches(":focus")) return;
      [matchingNodes, selectedIndex] = [nodes, 0];
      renderSuggestions();
    });
  };
  input.onkeydown = async (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step && suggestions.length) {
      event.preventDefault();
      selectedIndex = (selectedIndex + step + suggestions.length) % suggestions.length;
      renderSuggestions();
    }
    if (event.key === "Escape") input.blur();
    if (event.key !== "Enter") return;
    await pendingSearch;
    if (suggestions.length) selectNode(suggestions[selectedIndex]);
  };
}
