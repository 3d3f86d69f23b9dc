// navigator.clipboard is missing on plain http, which is how a cluster's TensorBoard is usually reached.
async function copyText(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const field = document.createElement("textarea");
    field.value = text;
    field.style.cssText = "position:fixed;top:0;opacity:0";
    document.body.append(field);
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button[data-copy]");
  if (!button) return;
  button.textContent = (await copyText(button.dataset.copy)) ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 2000);
});
