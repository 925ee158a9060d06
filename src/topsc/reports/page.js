// Lights up a spec's statement with its kernel lines, and a region with those that it is linked to.
for (const section of document.querySelectorAll("section")) {
  let pinned = null;

  const light = (statement) => {
    for (const line of section.querySelectorAll("[data-statement]")) {
      line.classList.toggle("lit", line.dataset.statement === statement);
    }
  };

  const trace = (region) => {
    const linked = new Set([region]);
    for (const link of section.querySelectorAll(".link")) {
      const ends = [link.dataset.from, link.dataset.to];
      link.classList.toggle("dim", region !== null && !ends.includes(region));
      if (ends.includes(region)) ends.forEach((end) => linked.add(end));
    }
    for (const other of section.querySelectorAll(".region")) {
      other.classList.toggle("dim", region !== null && !linked.has(other.dataset.region));
    }
  };

  const point = (target) => {
    light(target.closest("[data-statement]")?.dataset.statement ?? pinned);
    trace(target.closest(".region")?.dataset.region ?? null);
  };

  const pin = (target) => {
    const statement = target.closest("[data-statement]")?.dataset.statement;
    if (statement === undefined) return;
    pinned = pinned === statement ? null : statement;
    light(pinned);
    if (pinned !== null && target.closest(".spec")) {
      section.querySelector(".kernels .lit")?.scrollIntoView({ block: "nearest" });
    }
  };

  section.addEventListener("mouseover", (event) => point(event.target));
  section.addEventListener("focusin", (event) => point(event.target));
  section.addEventListener("mouseleave", () => point(section));
  section.addEventListener("click", (event) => pin(event.target));
  section.addEventListener("keydown", (event) => event.key === "Enter" && pin(event.target));
}
