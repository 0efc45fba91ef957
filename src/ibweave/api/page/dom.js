// All DOM elements are created here. Strings become text nodes, so a name is never parsed as markup.

export const findElement = (selector) => document.querySelector(selector);

/** `createElement("button.row.error", { onclick }, "text", child)`. Falsy children are skipped. */
export function createElement(tagAndClasses, properties, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.filter(Boolean));
  return element;
}

/** Replaces only the children that differ, so that a refresh preserves focus, selection and pending clicks. */
export function updateChildren(element, children) {
  const newChildren = children.filter(Boolean);
  while (element.children.length > newChildren.length) element.lastChild.remove();
  newChildren.forEach((child, index) => {
    const oldChild = element.children[index];
    if (!oldChild) element.append(child);
    else if (!child.isEqualNode(oldChild)) oldChild.replaceWith(child);
  });
}
