// Starts the viewer, after asking for a key if the server wants one.
const login = document.getElementById("login");

async function start(key) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const url = new URL("openapi.json", location).href;
  login.hidden = (await fetch(url, { headers })).status !== 401;
  if (!login.hidden) {
    document.getElementById("refusal").textContent = key ? "That key was refused." : "";
    return;
  }
  const viewer = SwaggerUIBundle({
    url,
    dom_id: "#viewer",
    defaultModelsExpandDepth: -1,
    displayRequestDuration: true,
    tryItOutEnabled: true,
    validatorUrl: null, // or it would send the document to swagger.io
    requestInterceptor(request) {
      if (request.loadSpec) Object.assign(request.headers, headers);
      return request;
    },
    onComplete: () => key && viewer.preauthorizeApiKey("key", key),
  });
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  start(document.getElementById("key").value.trim());
});
start("");
