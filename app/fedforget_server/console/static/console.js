// Every page works without this. It keeps a running job's progress fresh, and saves some clicks.

const live = document.getElementById("live");

async function refresh() {
  try {
    const answer = await fetch(live.dataset.url);
    if (answer.ok) {
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      const latest = page.getElementById("live");
      // The rest of the page tells what to do next, which depends on what is waited for.
      if (!latest || latest.dataset.awaits !== live.dataset.awaits) return showTheEnd();
      live.className = latest.className;
      if (latest.innerHTML !== live.innerHTML) live.replaceChildren(...latest.childNodes);
    }
  } catch {
    // The service is restarting; the job goes on.
  }
  setTimeout(refresh, 1000);
}

function showTheEnd() {
  // Loading the page anew would lose what is being typed.
  if (!document.querySelector("details[open]")) return location.replace(live.dataset.url);
  live.replaceChildren(document.getElementById("ended").content);
}

if (live) setTimeout(refresh, 1000);

// The server has to refuse too large a form unread, and could not give back what was typed.
for (const input of document.querySelectorAll("input[data-most-bytes]")) {
  input.addEventListener("change", () => {
    const most = Number(input.dataset.mostBytes);
    const isTooLarge = input.files[0]?.size > most;
    input.setCustomValidity(isTooLarge ? `A file may have ${most.toLocaleString()} bytes.` : "");
    input.reportValidity();
  });
}

const all = document.getElementById("select-all");
if (all) {
  all.closest("label").hidden = false;
  all.addEventListener("change", () => {
    for (const box of document.getElementsByName("selected")) box.checked = all.checked;
  });
}
