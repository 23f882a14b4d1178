// Keeps a running request's progress fresh, and loads the page anew when its job ends.
const live = document.getElementById("live");

async function refresh() {
  try {
    const page = new DOMParser().parseFromString(await (await fetch("")).text(), "text/html");
    const latest = page.getElementById("live");
    if (!latest) return location.reload();
    if (latest.innerHTML !== live.innerHTML) live.replaceChildren(...latest.childNodes);
  } catch {
    // The service is restarting; the job goes on.
  }
  setTimeout(refresh, 1000);
}

setTimeout(refresh, 1000);
