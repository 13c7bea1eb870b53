// Polls the server, and replaces each section whose HTML has changed.
const POLL_INTERVAL_MS = 300;
const REQUEST_TIMEOUT_MS = 5000;
const currentHtml = new Map();

async function updateSections() {
  const notice = document.getElementById("disconnected");
  try {
    const response = await fetch("sections", { cache: "no-store", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    for (const [id, html] of Object.entries(await response.json())) {
      if (currentHtml.get(id) !== html) {
        document.getElementById(id).innerHTML = html;
        currentHtml.set(id, html);
      }
    }
    notice.hidden = true;
  } catch {
    notice.hidden = false;
  }
  setTimeout(updateSections, POLL_INTERVAL_MS);
}

updateSections();
