// Buttons that inject and clear faults on a link of a simulated fabric.

import { ApiError, postJson } from "../api.js";
import { createElement } from "../dom.js";
import { showToast } from "./header.js";

const BUTTON_LABELS = {
  cut: "Cut",
  plug: "Plug back",
  degrade: "Drop to 1x",
  errors: "Add errors",
  load: "Add load",
  mend: "Repair",
};

export function createFaultButton(link, fault) {
  const onclick = () =>
    postJson("sim/faults", { port: link.key, fault }).catch((error) => {
      const isSignedOut = error instanceof ApiError && error.status === 401;
      showToast(
        isSignedOut ? "To inject faults, open the link that “ibweave page --sim” prints." : error.message,
        "error",
      );
    });
  return createElement("button.fault", { value: link.key, onclick }, BUTTON_LABELS[fault]);
}

export function createFaultButtons(link) {
  const faults = link.state === "down" ? ["plug"] : ["cut", "degrade", "errors", "load", "mend"];
  return faults.map((fault) => createFaultButton(link, fault));
}
